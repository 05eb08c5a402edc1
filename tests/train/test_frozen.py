"""Training above a frozen encoder, and the table of ablations."""

import json
import shutil
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from amgn import Pipeline
from amgn.errors import UserError
from amgn.features.batch import collate
from amgn.nn.dropout import Dropout
from amgn.readers.joint import JointReader
from amgn.saving.components import for_prediction
from amgn_train import train
from amgn_train.data import states
from amgn_train.data.cache import Cache
from amgn_train.data.loading import pad_tokens
from amgn_train.recipe_loading import load_recipe
from amgn_train.study import cli, jobs, rows
from tests import samples

pytestmark = pytest.mark.xdist_group("frozen")


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    """The settings of a tiny frozen reader, on a selector that is already trained."""
    root = tmp_path_factory.mktemp("frozen")
    samples.save_encoder(root / "encoder")
    train(root / "selector", recipe="tiny", train=samples.TRAIN, settings=["reader_training.max_steps=1"])
    return [f"reader.encoder={root / 'encoder'}", "reader.frozen=true", f"selector_from={root / 'selector'}"]


@pytest.fixture
def run(frozen, tmp_path):
    def run(name, *settings):
        settings = [*frozen, f"cache_dir={tmp_path / 'cache'}", "keep_best=false", *settings]
        train(tmp_path / name, recipe="tiny", train=samples.TRAIN, dev=samples.DEV, settings=settings)
        return tmp_path / name

    return run


@pytest.fixture
def encoded(monkeypatch):
    """How many sequences each call of a reader's encoder has had."""
    counts, run_encoder = [], JointReader.run_encoder
    monkeypatch.setattr(
        JointReader, "run_encoder", lambda self, t: counts.append(len(t.mask)) or run_encoder(self, t)
    )
    return counts


def test_runs_that_differ_above_the_encoder_share_its_states_and_save_ordinary_models(run, encoded):
    questions = samples.examples(samples.DEV)
    models = [run("amgn")]
    assert sum(encoded) == len(samples.examples()) + len(questions)
    encoded.clear()
    models += [
        run("other", "seed=1", "graph.edges=false"),
        *(run(k, f"reader.kind={k}") for k in ("dfgn", "qfe")),
    ]
    assert not encoded
    for model in models:
        held = [name for name in load_file(model / "model.safetensors") if name.startswith("reader.encoder.")]
        assert held == ["reader.encoder.fingerprint.digest"]
        said = list(Pipeline.from_pretrained(model).predict(questions))
        scored = json.loads((model / "dev_predictions.json").read_text())
        assert scored["answer"] == {p.id: p.answer for p in said}
        assert scored["sp"] == {p.id: list(map(list, p.supporting_facts)) for p in said}


def test_other_tokens_or_other_weights_get_their_own_states(run, encoded, tmp_path):
    run("first")
    encoded.clear()
    run("shorter", "reader.max_length=40")
    assert encoded
    encoded.clear()
    samples.save_encoder(tmp_path / "other", seed=1)
    run("other weights", f"reader.encoder={tmp_path / 'other'}")
    assert encoded


@pytest.mark.parametrize("kind", ["amgn", "dfgn", "qfe"])
def test_stored_and_padded_states_give_the_loss_that_the_encoder_gives(frozen, tmp_path, kind):
    reader = samples.reader(load_recipe("tiny", [*frozen, f"reader.kind={kind}"]))
    for_prediction(reader, samples.CPU)
    featurize = reader.featurizer(samples.tokenizer().backend_tokenizer)
    found = [reader.row(featurize, example, example.gold()) for example in samples.examples()[:5]]
    plain = reader.collate(found, samples.CPU)
    reader.stored_states = states.States(reader, Cache(tmp_path)).of_batch
    stored = pad_tokens(reader.collate(found, samples.CPU), 256)
    torch.testing.assert_close(*(reader.loss(reader(b), b) for b in (stored, plain)), rtol=1e-3, atol=0)


def test_a_stopped_run_encodes_only_what_is_left_and_a_damaged_shard_again(
    run, encoded, tmp_path, monkeypatch
):
    monkeypatch.setattr(states, "SHARD", 4)
    whole = load_file(run("whole") / "model.safetensors")
    shutil.rmtree(tmp_path / "cache")
    encode, calls = states.States._encode, iter([True, True, False])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(states.States, "_encode", lambda *a: encode(*a) if next(calls) else signal_stop())
        run("stopped")
    kept = sorted(tmp_path.glob("cache/states-*/*.arrow"))
    kept[0].write_bytes(kept[0].read_bytes()[:-900] + bytes(900))
    encoded.clear()
    resumed = load_file(run("stopped") / "model.safetensors")
    assert len(kept) == 2 and sum(encoded) == len(samples.examples()) - 4 + len(samples.examples(samples.DEV))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def signal_stop():
    raise KeyboardInterrupt


def test_the_disk_that_it_needs_is_said_and_too_little_is_refused(
    run, encoded, tmp_path, monkeypatch, capsys
):
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"need [\d.]+kB more in .*100B free"):
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100))
        run("model")
    assert not encoded
    run("model")
    log = capsys.readouterr().err
    most, said = (float(log.split(words)[1].partition("kB")[0]) for words in ("take up to ", "states take "))
    largest = max(path.stat().st_size for path in tmp_path.glob("cache/states-*/*.arrow"))
    assert largest / 1e3 == pytest.approx(said, rel=0.02) and said < most


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["reader.frozen=true"], "needs a pretrained encoder"),
        (["reader.frozen=true", "reader.encoder=a/b", "reader.adapter_rank=2"], "has no adapters"),
        (["reader.frozen=true", "reader.kind=cogqa"], "frozen: no such setting"),
    ],
)
def test_what_cannot_be_frozen_is_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        load_recipe("tiny", settings)


def test_without_edges_the_nodes_stay_and_no_link_does():
    with_edges, without = samples.features(), samples.features("graph.edges=false")
    assert [row.node_spans for row in without] == [row.node_spans for row in with_edges]
    graph = load_recipe("tiny").graph
    assert collate(with_edges, graph, samples.CPU).edges.any()
    assert not collate(without, graph, samples.CPU).edges.any()


@pytest.mark.parametrize(("p", "dtype"), [(0.1, torch.float32), (0.5, torch.bfloat16)])
def test_dropout_drops_its_share_keeps_the_mean_and_follows_torchs_seed(p, dtype):
    ones, layer = torch.ones(3, 333, 401, dtype=dtype, requires_grad=True), Dropout(p)
    first, second = layer(ones), layer(ones)
    torch.manual_seed(0)
    assert torch.equal(layer(ones), first) and not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(p, abs=0.003)
    assert first.float().mean().item() == pytest.approx(1, abs=0.006)
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first) and layer.eval()(ones) is ones


def test_the_rows_are_different_models_and_cover_the_papers_tables():
    models = {json.dumps(load_recipe("study", row.changes).identity()) for row in rows.ROWS}
    assert len(models) == len({row.folder for row in rows.ROWS}) == len(rows.ROWS)
    # Ten rows of Table 2, six of Table 3, and two of Table 1.
    assert sum(len(row.paper) for row in rows.ROWS) == 18


def test_the_study_makes_its_table_resumes_and_takes_a_row_of_ones_own(frozen, tmp_path, monkeypatch):
    recipe, out = tmp_path / "recipe.toml", tmp_path / "study"
    lines = (
        f"{key} = {value if value == 'true' else repr(value)}"
        for key, value in (s.split("=") for s in frozen)
    )
    recipe.write_text("\n".join(['extends = "tiny"', *lines]))
    monkeypatch.setattr(rows, "ROWS", rows.ROWS[:2])

    def study(*more):
        fixed = [
            "--recipe",
            recipe,
            "--train",
            samples.TRAIN,
            "--dev",
            samples.DEV,
            "--out",
            out,
            "--seeds",
            2,
        ]
        return CliRunner().invoke(cli.app, list(map(str, [*fixed, *more])), catch_exceptions=False)

    assert "no such setting" in study("--set", "reader.hopz=3").stderr and not out.exists()
    assert "holds no study" in study("--out", tmp_path).stderr
    assert study("--processes", 1).stdout == (out / "table.md").read_text()
    base, no_graph = json.loads((out / "table.json").read_text())
    scores = [
        json.loads(p.read_text())["joint_f1"] for p in sorted(out.glob("reader.hops=0/*/dev_scores.json"))
    ]
    assert no_graph["seeds"] == pytest.approx([100 * score for score in scores])
    gap = no_graph["scores"]["joint_f1"] - base["scores"]["joint_f1"]
    assert no_graph["change"]["difference"] == pytest.approx(gap) and no_graph["paper_change"] == [-3.8]
    assert (out / "table.png").read_bytes().startswith(b"\x89PNG")

    trained = []

    def in_this_process(planned, _):
        trained.extend(job.out.parent.name for job in planned if not job.finished and not job.train())

    monkeypatch.setattr(jobs, "train_all", in_this_process)
    table = study("--set", "reader.hops=3 reader.update_order=ss, ee").stdout
    assert trained == ["reader.hops=3+reader.update_order=ss,_ee"] * 2 and len(table.splitlines()) == 5
    assert "holds a different run" in study("--limit", 6).stderr
