"""Models and stopped runs that earlier releases wrote keep opening, and give what they gave then."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_leaves

from amgn import Pipeline
from amgn.config import Rules
from amgn.errors import UserError
from amgn.explain.walks import steps_along, walk
from amgn.features.featurize import Featurizer
from amgn.nn.encoder import load_tokenizer
from amgn.saving import checkpoint
from amgn.saving.locate import digest_model, locate
from amgn_train.folder import RunFolder
from amgn_train.recipe import Recipe
from amgn_train.recipe_loading import load_recipe
from tests import samples

SAVED = Path(__file__).parents[1] / "saved"
THREE = SAVED / "format-3"


def assert_same_weights(found, expected):
    # The saved model went on training these, which a softmax cancels, by rounding noise.
    for name in ("cascade.start_head.bias", "cascade.end_head.bias", "encoder_heads.span.bias"):
        del found[f"reader.{name}"], expected[f"reader.{name}"]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_model_in_format_1_gives_the_logits_that_it_gave_when_saved():
    pipeline = Pipeline.from_pretrained(SAVED / "format-1/model", "cpu")
    example = samples.examples(SAVED / "format-1/questions.json")[0]
    expected = json.loads((SAVED / "format-1/expected.json").read_text())
    assert pipeline.select([example])[0].paragraphs == expected["selected"]
    tokenizer = load_tokenizer(SAVED / "format-1/model/reader").backend_tokenizer
    featurize = Featurizer(tokenizer, pipeline.config.reader.max_length, pipeline.config.graph)
    ((output, _),) = pipeline.reader.read([featurize(example, expected["selected"])])
    for name, logits in output._asdict().items():
        real = [value for value in expected[name] if value > -1e30]  # That release padded more.
        assert logits[logits > -1e30].tolist() == pytest.approx(real, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_in_an_earlier_format_resumes(train, tmp_path, version):
    saved = SAVED / "format-1"
    out = shutil.copytree(SAVED / f"format-{version}/stopped", tmp_path / "run")
    command = ["--recipe", saved / "recipe.toml", "--train", saved / "questions.json", "--out", out]
    train(*command, "--set", "selector.kind=two-hop", fails="selector.kind is 'single' there")
    train(*command, "--set", "reader.max_answer_tokens=9", fails="max_answer_tokens is 16 there")
    log = train(*command).stderr
    assert "reader: resuming after step 2" in log
    found, expected = (load_file(path / "model.safetensors") for path in (out, saved / "model"))
    assert_same_weights(found, expected)


def test_a_run_of_an_earlier_starter_recipe_takes_todays_settings_of_prediction(tmp_path):
    today, defaults = load_recipe("starter").identity(), Recipe().identity()
    then = load_recipe("starter", ["selector.cpu_precision=int8", "reader.cpu_precision=fp32"]).identity()
    (tmp_path / "run.json").write_text(json.dumps(then))
    with pytest.raises(UserError, match="cpu_precision"):  # This version wrote it, so the user chose these.
        RunFolder(tmp_path, today, defaults).check()
    del then["selector"]["screen"]
    (tmp_path / "run.json").write_text(json.dumps(then))
    RunFolder(tmp_path, today, defaults).check()


def with_encoders(folder):
    """Format 3's folders all had the same tokenizer, and the same two encoders' configurations."""
    for part in ("reader", "selector"):
        shutil.copytree(THREE / "stopped/reader", folder / part, dirs_exist_ok=True)
        shutil.copy(THREE / "stopped" / part / "config.json", folder / part)
    return folder


@pytest.fixture(scope="module", params=["amgn", "dfgn", "qfe", "cogqa", "decomprc"])
def format_3(request, tmp_path_factory):
    """A whole model. All five share one selector, and the saved checksum covers both halves."""
    folder = with_encoders(shutil.copytree(THREE / request.param, tmp_path_factory.mktemp("three") / "model"))
    with safe_open(folder / "reader.safetensors", "pt") as file:
        metadata = file.metadata()
    weights = load_file(THREE / "stopped/checkpoints/selector.safetensors")
    save_file(weights | load_file(folder / "reader.safetensors"), folder / "model.safetensors", metadata)
    return folder, Pipeline.from_pretrained(folder, "cpu"), json.loads((folder / "expected.json").read_text())


@torch.no_grad()
def test_a_model_in_format_3_gives_the_logits_that_it_gave_when_saved(format_3, monkeypatch):
    folder, pipeline, expected = format_3
    monkeypatch.chdir(THREE)  # DecompRC's settings name its labels.
    example, reader = samples.examples(THREE / "questions.json")[0], pipeline.reader
    assert list(expected["parts"]) == list(reader.parts)
    for part, wanted in expected["parts"].items():
        spec = reader.dataset_spec(part, load_tokenizer(folder / "reader").backend_tokenizer)
        batch = spec.collate(spec.rows(example, 1 if part == "scorer" else 2, example.gold()), samples.CPU)
        output = reader.get_submodule(part)(batch)
        # The last of DFGN's outputs has its masks, padding and all. They are in its loss.
        leaves = tree_leaves(output[0] if reader.config.kind == "dfgn" else output)
        for logits, values in zip(leaves, wanted["logits"], strict=True):
            if reader.config.kind == "cogqa" and logits is output[0].words:  # Nothing reads padding's states.
                real = batch.passages.tokens.mask
                logits, values = logits[real], torch.tensor(values).view_as(logits)[real].flatten().tolist()
            assert logits[logits > -1e30].tolist() == pytest.approx(values, rel=1e-4, abs=1e-4)
        loss = reader.get_submodule(part).loss(output, batch)
        assert loss.tolist() == pytest.approx(wanted["loss"], rel=1e-4, abs=1e-4)


def attention_walk(shown):
    """That release's chain for AMGN, the likeliest walk along the first hop. It pins the attention."""
    start = torch.tensor(shown.nodes.asked() + [False] * len(shown.nodes.sentences))
    path, _ = walk(start, [layer.weights for layer in shown.attention if layer.hop == 0])
    return steps_along(shown.nodes, path)


def test_a_model_in_format_3_predicts_what_it_did_when_saved(format_3):
    """Questions go in as they were typed, since that release did not respell them."""
    _, pipeline, expected = format_3
    examples = [replace(example, labels=None) for example in samples.examples(THREE / "questions.json")]
    shown = pipeline.answer(examples, pipeline.selector.select(examples, pipeline.rules), 8)
    for index, wanted in enumerate(expected["predictions"]):
        found = shown[index].with_chain().prediction
        assert list(found.paragraph_indices) == wanted["paragraphs"]
        chain = attention_walk(shown[index]) if pipeline.config.reader.kind == "amgn" else found.chain
        assert [[s.kind, s.text, pytest.approx(s.weight, abs=1e-3)] for s in chain] == wanted["chain"]
        # The answer's own sentence is now always cited.
        home = {(found.source.title, found.source.sentence)} if found.source else set()
        assert set(found.supporting_facts) == {*map(tuple, wanted["supporting_facts"]), *home}
        if (pipeline.config.reader.kind, index) == ("dfgn", 0):  # Each word of a span now costs a little.
            assert (wanted["answer"], found.answer) == ("an iron lattice tower in Paris. It", "It")
        elif (pipeline.config.reader.kind, index) == ("dfgn", 2):  # "Are ... both rivers?" now gets no span.
            assert (wanted["answer"], found.answer) == ("Tyrrhenian", "yes")
        else:
            assert found.answer == wanted["answer"]
            assert found.confidence == pytest.approx(wanted["confidence"], abs=1e-3)


def test_a_run_stopped_in_format_3_resumes(train, tmp_path):
    out = with_encoders(shutil.copytree(THREE / "stopped", tmp_path / "run"))
    settings = ["reader.node_dim=4", "reader.encoder_heads=true", "reader.normalize_nodes=true"]
    command = ["--recipe", THREE / "recipe.toml", "--train", THREE / "questions.json", "--out", out]
    command += [part for setting in settings for part in ("--set", setting)]
    train(*command, "--set", "graph.plus=false", fails="graph.plus is True there")
    assert "reader: resuming after step 100" in train(*command).stderr
    selector = load_file(THREE / "stopped/checkpoints/selector.safetensors")
    expected = selector | load_file(THREE / "amgn/reader.safetensors")
    assert_same_weights(load_file(out / "model.safetensors"), expected)


FOUR = SAVED / "format-4"


def of_format_4(name, folder):
    with_encoders(shutil.copytree(FOUR / name, folder))
    for part in ("reader", "selector"):
        shutil.copy(FOUR / "tokenizer.json", folder / part)
    return folder


@torch.no_grad()
def test_a_model_in_format_4_gives_the_logits_that_it_gave_when_saved(tmp_path):
    folder, example = of_format_4("model", tmp_path / "model"), samples.examples(THREE / "questions.json")[0]
    reader = Pipeline.from_pretrained(folder, "cpu").reader
    row = reader.featurizer(load_tokenizer(folder / "reader").backend_tokenizer)(example, example.gold())
    expected = json.loads((FOUR / "expected.json").read_text())
    for name, logits in reader(reader.collate([row], samples.CPU))._asdict().items():
        assert logits[logits > -1e30].tolist() == pytest.approx(expected[name], rel=1e-4, abs=1e-4)


def test_a_run_stopped_in_format_4_resumes(train, tmp_path):
    out, questions = of_format_4("stopped", tmp_path / "run"), THREE / "questions.json"
    log = train(
        "--recipe", FOUR / "recipe.toml", "--train", questions, "--dev", questions, "--out", out
    ).stderr
    assert "reader: resuming after step 4" in log
    found, expected = (load_file(path / "model.safetensors") for path in (out, FOUR / "model"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_run_of_version_0_4_that_began_from_a_packaged_model_goes_on(tmp_path):
    today = load_recipe(None, init="@fast").identity() | {"init": digest_model(locate("@fast"))}
    then = copy.deepcopy(today) | {"init": "f6306cc022d88577f4702b2b8870de3c31ab83648f9bfe4039508217426197a7"}
    then["reader"]["no_answer_threshold"] = 0.45
    del then["reader"]["rules"]
    del then["batch_scale"]
    (tmp_path / "run.json").write_text(json.dumps(then))
    RunFolder(tmp_path, today, Recipe().identity()).check()
    with pytest.raises(UserError, match="init is"):
        RunFolder(tmp_path, today | {"init": digest_model(locate("@starter"))}, Recipe().identity()).check()


def test_a_model_in_format_4_keeps_its_rules_whatever_the_defaults_become(tmp_path):
    folder = of_format_4("model", tmp_path / "model")
    saved = json.loads((folder / "config.json").read_text())
    saved["reader"] |= {"support_threshold": 0.4, "further_threshold": 0.7}
    (folder / "config.json").write_text(json.dumps(saved))
    rules = checkpoint.load_config(folder).reader.rules
    assert rules.model_fields_set == set(Rules.model_fields)
    assert (rules.partner_threshold, rules.partner_on_topic, rules.bridge_weight) == (0.3, True, 11)


def over_the_saved_encoder(name, folder):
    """A copy of a model or a run whose settings name tests/saved/encoder, with that encoder's files."""
    shutil.copytree(SAVED / name, folder)
    for settings in folder.glob("*.json"):
        settings.write_text(settings.read_text().replace("FOLDER", str(SAVED.resolve())))
    for part in ("reader", "selector"):
        shutil.copytree(SAVED / "encoder", folder / part, ignore=shutil.ignore_patterns("*.safetensors"))
    return folder


@torch.no_grad()
def test_adapters_in_format_2_give_the_states_that_they_gave_when_saved(tmp_path):
    folder = over_the_saved_encoder("format-2/adapters", tmp_path / "model")
    pipeline = Pipeline.from_pretrained(folder, "cpu", "fp32")
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        states = getattr(pipeline, name).pretrained()[0](torch.arange(3, 9)[None])[0]
        assert states[0, 0].tolist() == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
def test_a_model_in_format_5_gives_the_logits_that_it_gave_when_saved(tmp_path):
    reader = Pipeline.from_pretrained(
        over_the_saved_encoder("format-5/model", tmp_path / "model"), "cpu"
    ).reader
    example = samples.examples(THREE / "questions.json")[0]
    row = reader.featurizer(reader.tokenizer)(example, example.gold())
    expected = json.loads((SAVED / "format-5/expected.json").read_text())
    for name, logits in reader(reader.collate([row], samples.CPU))._asdict().items():
        # A state that lies between two values of bfloat16 may round either way on another processor.
        assert logits[logits > -1e30].tolist() == pytest.approx(expected[name], abs=3e-3)
    assert not reader.config.rules.recase


def test_a_run_stopped_in_format_5_resumes(train, tmp_path, monkeypatch):
    out = over_the_saved_encoder("format-5/stopped", tmp_path / "run")
    monkeypatch.chdir(SAVED)
    log = train("--recipe", "format-5/recipe.toml", "--train", THREE / "questions.json", "--out", out).stderr
    assert "reader: resuming after step 2" in log
    found, expected = (load_file(path / "model.safetensors") for path in (out, SAVED / "format-5/model"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
