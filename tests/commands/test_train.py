import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from amgn import Pipeline
from amgn.data.featurize import Featurizer
from amgn.nn.encoder import load_tokenizer
from amgn_train import folder, loop
from tests import samples

SAVED = Path(__file__).parent / "saved"


def assert_same_weights(left, right, prefix=""):
    ours, theirs = (
        {k: v for k, v in load_file(f / "model.safetensors").items() if k.startswith(prefix)}
        for f in (left, right)
    )
    assert ours
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 if torch.cuda.is_available() else 0)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, train("--out", out, "--dev", samples.DEV)


def test_a_run_reports_progress_curves_and_scores(finished):
    out, result = finished
    assert all(text in result.stderr for text in ("examples/s", "left, loss", "dropped:"))
    assert json.loads(result.stdout) == json.loads((out / "dev_scores.json").read_text())
    assert [event.step for event in EventAccumulator(str(out / "logs/reader")).Reload().Scalars("loss")] == [
        *range(1, 9)
    ]
    assert json.loads((out / "config.json").read_text())["graph"]["mentions"] == "rules"
    assert not (out / "checkpoints").exists()


@pytest.mark.parametrize("stage", ["selector", "reader"])
def test_the_same_command_resumes_a_stopped_run(train, finished, tmp_path, monkeypatch, stage):
    step = loop.Trainer.step

    def stopping(self, number, *args, **kwargs):
        if (self._stage.name, number) == (stage, 7):
            raise OSError("the disk is full")
        return step(self, number, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "step", stopping)
        train("--out", tmp_path, "--set", "checkpoint_steps=2", fails="the disk is full")
    assert [path.stem[-1] for path in sorted((tmp_path / "checkpoints" / stage).iterdir())] == ["4", "6"]
    log = train("--out", tmp_path).stderr
    assert f"{stage}: resuming after step 6" in log and ("selector: already finished" in log) == (
        stage == "reader"
    )
    assert_same_weights(tmp_path, finished[0])


def test_a_folder_with_anything_else_in_it_is_left_alone(train, finished, tmp_path):
    out = finished[0]
    before = contents(out)
    assert "already finished" in train("--out", out, "--set", "micro_batch_size=1").stderr
    train("--out", out, "--set", "reader.hops=1", fails="reader.hops is 2 there and 1 here")
    train("--out", out, "--limit", 5, fails="training_data")
    assert contents(out) == before
    (tmp_path / "notes.txt").write_text("mine")
    train("--out", tmp_path, fails="holds no run")
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"mine"}


def test_two_jobs_cannot_share_a_folder(train, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_SECONDS", 0)
    with FileLock(tmp_path / ".lock"):
        train("--out", tmp_path, fails="another job")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "reader.hopz=1"], "no such setting"),
        (["--set", "optimizer=apex"], "NVIDIA's apex"),
        (["--train", "absent.json"], "no such file"),
        (["--dev", "absent.json"], "no such file"),
        (["--recipe", "papr"], "no recipe"),
    ],
)
def test_a_mistake_is_refused_before_any_download(train, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it went to the network"))
    train("--recipe", "paper", "--out", tmp_path / "out", *arguments, fails=cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("steps", ["1", "8"])
def test_divergence_saves_no_model(train, tmp_path, steps):
    settings = [
        "optimizer=sgd",
        "reader_training.learning_rate=1e38",
        "weight_decay=1e4",
        f"reader_training.max_steps={steps}",
    ]
    train(
        "--out",
        tmp_path,
        *(part for s in [*settings, "selector_training.learning_rate=1e-9"] for part in ("--set", s)),
        fails="Lower the learning rate",
    )
    assert not (tmp_path / "model.safetensors").exists()


def test_a_finished_selector_can_be_shared(train, finished, tmp_path):
    train(
        "--out",
        tmp_path,
        "--set",
        f"selector_from={finished[0]}",
        "--set",
        "seed=1",
        "--set",
        "reader.projection=global",
    )
    assert_same_weights(tmp_path, finished[0], "selector.")
    assert len(list(Pipeline.from_pretrained(tmp_path).predict(samples.examples(samples.DEV)))) == 5


def test_a_model_in_format_1_gives_the_logits_that_it_gave_when_saved():
    pipeline = Pipeline.from_pretrained(SAVED / "format-1/model", "cpu")
    example = samples.examples(SAVED / "format-1/questions.json")[0]
    expected = json.loads((SAVED / "format-1/expected.json").read_text())
    assert pipeline.select([example])[0].paragraphs == expected["selected"]
    tokenizer = load_tokenizer(SAVED / "format-1/model/reader").backend_tokenizer
    featurize = Featurizer(tokenizer, pipeline.config.reader.max_length, pipeline.config.graph)
    ((output, _),) = pipeline.reader.read([featurize(example, expected["selected"])])
    for name, logits in output._asdict().items():
        assert logits.tolist() == pytest.approx(expected[name], rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_in_an_earlier_format_resumes(train, tmp_path, version):
    saved = SAVED / "format-1"
    out = shutil.copytree(SAVED / f"format-{version}/stopped", tmp_path / "run")
    command = ["--recipe", saved / "recipe.toml", "--train", saved / "questions.json", "--out", out]
    train(*command, "--set", "selector.kind=two-hop", fails="selector.kind is 'single' there")
    log = train(*command).stderr
    assert "reader: resuming after step 2" in log
    found, expected = (load_file(path / "model.safetensors") for path in (out, saved / "model"))
    # The saved model went on training these, which a softmax cancels, by rounding noise.
    for name in ("cascade.start_head.bias", "cascade.end_head.bias", "encoder_heads.span.bias"):
        del found[f"reader.{name}"], expected[f"reader.{name}"]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
