import json
import resource
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import amgn_train
from amgn import Pipeline
from amgn.data.submission import Submission
from amgn.errors import UserError
from amgn_train import checkpoints, folder, trainer
from amgn_train.data.batches import BatchOrder
from amgn_train.dev import DevSet
from amgn_train.engines import local
from bench.launched import curves
from tests import samples
from tests.data.test_layouts import LAYOUTS, SQUAD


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
    return out, train("--out", out)


def curve(out, stage, tag):
    return curves.curve(out / "logs" / stage, tag)


def test_a_run_reports_progress_curves_and_scores(train, tmp_path):
    out = tmp_path
    result = train("--out", out, "--dev", samples.DEV)
    scores, dev = json.loads(result.stdout), curve(out, "reader", "dev/joint_f1")
    assert list(dev) == [2, 4, 6, 8] and scores["joint_f1"] == pytest.approx(max(dev.values()))
    selected = curve(out, "selector", "dev/gold_paragraphs_selected")
    assert len(selected) == 4 and scores["gold_paragraphs_selected"] == pytest.approx(max(selected.values()))
    assert all(text in result.stderr for text in ("examples/s", "left, loss", "dropped:"))
    assert json.loads(result.stdout) == json.loads((out / "dev_scores.json").read_text())
    assert [event.step for event in EventAccumulator(str(out / "logs/reader")).Reload().Scalars("loss")] == [
        *range(1, 9)
    ]
    assert json.loads((out / "config.json").read_text())["graph"]["mentions"] == "rules"
    assert not (out / "checkpoints").exists()


def stop_at_step_7(train, out, stage, *arguments):
    step = trainer.Trainer.step

    def stopping(self, number, *args, **kwargs):
        if (self._stage.name, number) == (stage, 7):
            raise OSError("the disk is full")
        return step(self, number, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "step", stopping)
        train("--out", out, "--set", "checkpoint_steps=2", *arguments, fails="the disk is full")


@pytest.mark.parametrize("stage", ["selector", "reader"])
def test_the_same_command_resumes_a_stopped_run(train, finished, tmp_path, stage):
    stop_at_step_7(train, tmp_path, stage)
    assert [path.stem[-1] for path in sorted((tmp_path / "checkpoints" / stage).iterdir())] == ["4", "6"]
    log = train("--out", tmp_path).stderr
    assert f"{stage}: resuming after step 6" in log and ("selector: already finished" in log) == (
        stage == "reader"
    )
    assert_same_weights(tmp_path, finished[0])
    steps = [
        event.step for event in EventAccumulator(str(tmp_path / "logs" / stage)).Reload().Scalars("loss")
    ]
    assert steps == [*range(1, len(steps) + 1)] and len(steps) > 7


@pytest.mark.parametrize("most_bytes", [0, 3000, 70_000])
def test_a_full_disk_is_one_line_and_the_run_goes_on_afterwards(train, finished, tmp_path, most_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        train("--out", tmp_path, fails="File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train("--out", tmp_path)
    assert_same_weights(tmp_path, finished[0])


@pytest.mark.parametrize(
    ("files", "cut", "resumed"),
    [
        ("reader/*6.safetensors", False, "reader: resuming after step 4"),
        ("reader/*6.safetensors", True, "reader: resuming after step 4"),
        ("reader/*", False, "selector: already finished"),
        ("selector.safetensors", False, "selector: resuming after step"),
    ],
)
def test_damaged_work_gives_way_to_the_work_before_it(train, finished, tmp_path, files, cut, resumed):
    stop_at_step_7(train, tmp_path, "reader")
    for path in (tmp_path / "checkpoints").glob(files):
        content = path.read_bytes()
        path.write_bytes(content[:-9000] if cut else content[:-9000] + bytes(4096) + content[-9000 + 4096 :])
    log = train("--out", tmp_path).stderr
    assert "is damaged" in log and resumed in log
    assert_same_weights(tmp_path, finished[0])


def test_a_job_that_waited_for_the_folder_does_not_train_again(train, finished, tmp_path, monkeypatch):
    claim = folder.RunFolder.claim

    def the_other_job_finishes_first(self):
        shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
        return claim(self)

    monkeypatch.setattr(folder.RunFolder, "claim", the_other_job_finishes_first)
    monkeypatch.setattr(trainer.Trainer, "step", lambda *_, **__: pytest.fail("it trained again"))
    assert "already finished" in train("--out", tmp_path).stderr


def test_several_files_train_as_one_that_holds_them_all(train, tmp_path):
    boolq = {"question": "is it wet", "passage": "It is wet.", "answer": True}
    parts = [samples.records()[:4], [SQUAD, boolq], list(LAYOUTS.values())]
    for name, records in {**dict(enumerate(parts)), "all": [r for part in parts for r in part]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
    train(*(x for n in range(3) for x in ("--train", tmp_path / f"{n}.json")), "--out", tmp_path / "apart")
    train("--train", tmp_path / "all.json", "--out", tmp_path / "joined")
    assert_same_weights(tmp_path / "apart", tmp_path / "joined")


@pytest.mark.parametrize("selector", ["single", "two-hop"])
def test_answers_alone_train_predict_and_score(train, amgn_command, tmp_path, selector):
    bare = [{k: v for k, v in r.items() if k != "supporting_facts"} for r in samples.records()[:4]]
    data, model, out = tmp_path / "data.json", tmp_path / "model", tmp_path / "out.json"
    data.write_text(json.dumps(bare if selector == "two-hop" else SQUAD))
    trained = train("--train", data, "--dev", data, "--out", model, "--set", f"selector.kind={selector}")
    assert "selector stays untrained" in trained.stderr
    assert set(json.loads(trained.stdout)) == {"em", "f1", "prec", "recall", "questions"}
    amgn_command("predict", data, "--model", model, "--out", out)
    assert out.read_text() == (model / "dev_predictions.json").read_text()
    table = amgn_command("evaluate", out, data)
    assert "answer" in table.stdout and "support" not in table.stdout and "answer alone" in table.stderr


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
        (["--dev", samples.DEV, "--dev", samples.TRAIN], "--dev takes one file"),
        (["--train", samples.TRAIN, "--train", "absent.json"], "no such file"),
        (["--set", "train=other.json"], "both given"),
        (["--set", "reader.hops=1000000000"], "reader.hops"),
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
        "selector.top_k=2",
        "--set",
        "selector_training.epochs=2",  # As it was trained.
        "--set",
        "seed=1",
        "--set",
        "reader.projection=global",
    )
    assert_same_weights(tmp_path, finished[0], "selector.")
    predictions = Pipeline.from_pretrained(tmp_path).predict(samples.examples(samples.DEV))
    assert [len(prediction.paragraphs) for prediction in predictions] == [2] * 5


def test_the_best_weights_are_saved_also_by_a_run_that_was_stopped_after_them(train, tmp_path, monkeypatch):
    seen, marks = [], iter([0.1, 0.9, 0.3, 0.2, 0.9])

    def score(self, model):
        seen.append(load_file(model / "model.safetensors"))
        return Submission({}, {}), {"f1": next(marks)}

    monkeypatch.setattr(DevSet, "score_model", score)
    arguments = "--dev", samples.DEV, "--set", "selector_training.max_steps=1"
    stop_at_step_7(train, tmp_path, "reader", *arguments)
    assert "reader: keeping the weights of step 4" in train("--out", tmp_path, *arguments).stderr
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), seen[1], rtol=0, atol=0)
    assert not torch.equal(*(seen[i]["reader.cascade.type_head.bias"] for i in (1, 3)))
    assert list(curve(tmp_path, "reader", "dev/f1")) == [2, 4, 6, 8]


def test_python_trains_as_the_command_does_and_returns_the_scores(finished, tmp_path):
    options = {"recipe": "tiny", "train": Path(samples.TRAIN), "dev": samples.DEV}
    # Scored only at its end, a stage keeps its last weights.
    scores = amgn_train.train(tmp_path, **options, settings={"eval_steps": 100, "prefetch": True})
    assert scores == json.loads((tmp_path / "dev_scores.json").read_text()) and scores["questions"] == 5
    assert_same_weights(tmp_path, finished[0])
    with pytest.raises(UserError, match=r"reader.hops is 2 there and 1 here"):
        amgn_train.train(tmp_path, **options, settings={"reader.hops": 1})


def test_init_goes_on_from_a_finished_model(finished, tmp_path):
    source, out = finished[0], tmp_path / "out"
    options = {"init": source, "train": samples.DEV}
    for setting, cause in (("reader.node_dim=8", "does not fit"), ("reader.kind=qfe", "cannot change")):
        with pytest.raises(UserError, match=cause):
            amgn_train.train(out, **options, settings=[setting])
    assert not out.exists()
    settings = {
        f"{stage}_training": {"max_steps": 1, "learning_rate": 1e-4} for stage in ("selector", "reader")
    }
    assert amgn_train.train(out, **options, settings=settings) is None
    for name in ("config.json", "reader/tokenizer.json"):
        assert json.loads((out / name).read_text()) == json.loads((source / name).read_text())
    assert json.loads((out / "run.json").read_text())["reader_training"]["batch_size"] == 4
    before, after = (load_file(model / "model.safetensors") for model in (source, out))
    for stage in ("selector.", "reader."):  # One step of Adam moves no weight by more than its rate.
        assert 5e-5 < max((after[k] - before[k]).abs().max() for k in before if k.startswith(stage)) < 2e-4
    with pytest.raises(UserError, match="different run"):
        amgn_train.train(source, **options)


def test_checkpoints_go_by_time_and_training_goes_on_while_one_is_written(
    train, finished, tmp_path, monkeypatch
):
    save, step, stepped = checkpoints.save_tensors, trainer.Trainer.step, threading.Event()

    def slow_save(path, *content):
        if path.stem.endswith("006"):
            assert stepped.wait(60), "training waited for the disk"
        save(path, *content)

    def note_step_7(self, number, *args, **kwargs):
        step(self, number, *args, **kwargs)
        if number == 6:
            stepped.set()
            raise OSError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_tensors", slow_save)
        patch.setattr(trainer.Trainer, "step", note_step_7)
        train("--out", tmp_path, "--set", "checkpoint_minutes=1e-9", fails="stopped")
    # The seventh step changed the weights before the sixth's were written.
    assert "resuming after step 6" in train("--out", tmp_path).stderr
    assert_same_weights(tmp_path, finished[0])


def test_a_loss_that_was_not_finite_between_log_lines_ends_the_run_before_a_checkpoint(train, tmp_path):
    settings = "selector_training.learning_rate=1e30", "log_steps=50", "checkpoint_steps=5"
    train("--out", tmp_path, *(part for s in settings for part in ("--set", s)), fails="at step 2. Lower")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_log_and_the_curves_give_the_pace_and_each_term_of_the_loss(train, tmp_path, monkeypatch):
    load, tokens = trainer.Trainer.load, []

    def slow_load(self, batch):
        passes = load(self, batch)
        if self._stage.name == "reader" and len(batch):
            tokens.append(
                sum(int(inputs.tokens.mask.sum()) for inputs, weight in passes if weight) / len(batch)
            )
            time.sleep(0.05)
        return passes

    monkeypatch.setattr(trainer.Trainer, "load", slow_load)
    log = train(
        "--out", tmp_path, "--set", "micro_batch_size=3", "--set", "reader_training.max_steps=3"
    ).stderr
    assert all(text in log for text in ("(span ", ", type ", ", support ", " tokens/s", "% waiting for data"))
    assert "skipped" not in log
    found = {
        tag: torch.tensor(list(curve(tmp_path, "reader", tag).values()))
        for tag in (
            "loss",
            "loss/span",
            "loss/type",
            "loss/support",
            "examples_per_second",
            "tokens_per_second",
            "data_wait_share",
        )
    }
    torch.testing.assert_close(found["loss/span"] + found["loss/type"] + found["loss/support"], found["loss"])
    torch.testing.assert_close(
        found["tokens_per_second"] / found["examples_per_second"], torch.tensor(tokens)
    )
    sizes = torch.tensor([len(batch) for batch in BatchOrder(np.zeros(13), 4, 0).between(0, 3)])
    waited = found["data_wait_share"] * sizes / found["examples_per_second"]
    assert (waited >= 0.049).all() and (found["data_wait_share"] < 1).all()


def test_steps_that_loss_scaling_skips_are_counted_also_across_a_stop(train, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "INITIAL_LOSS_SCALE", 2.0**20)
    settings = "--set", "precision=fp16", "--set", "log_steps=3", "--set", "selector_training.max_steps=1"
    stop_at_step_7(train, tmp_path, "reader", *settings)
    log = train("--out", tmp_path, *settings).stderr
    taken = curve(tmp_path, "reader", "gradient_norm")
    expected = {step: sum(n not in taken for n in range(1, step + 1)) for step in range(1, 9)}
    assert curve(tmp_path, "reader", "skipped_steps") == expected and expected[6] > 0
    assert f"{expected[8]} steps skipped" in log


@pytest.mark.parametrize("step", [3, 4, 8])  # Between scorings, at one, and at the end.
def test_sigterm_loses_no_step_and_no_score(train, tmp_path, monkeypatch, step):
    take = trainer.Trainer.step

    def signalled(self, number, *args, **kwargs):
        if (self._stage.name, number + 1) == ("reader", step):
            signal.raise_signal(signal.SIGTERM)
        take(self, number, *args, **kwargs)

    arguments = "--dev", samples.DEV, "--set", "selector_training.max_steps=1", "--set", "eval_steps=4"
    handler = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "step", signalled)
        stopped = train(
            "--out", tmp_path, *arguments, "--set", "log_steps=50", fails=f"SIGTERM after step {step} "
        )
    assert stopped.exit_code == 143 and signal.getsignal(signal.SIGTERM) == handler
    assert f"resuming after step {step} " in train("--out", tmp_path, *arguments).stderr
    assert list(curve(tmp_path, "reader", "dev/f1")) == [4, 8]


def test_a_run_from_init_that_resumes_with_other_dev_questions_can_still_keep_its_start(
    train, finished, tmp_path, monkeypatch
):
    start = load_file(finished[0] / "model.safetensors")

    def score(self, model):  # Any training does harm.
        key = "reader.cascade.type_head.bias"
        return Submission({}, {}), {
            "f1": float(load_file(model / "model.safetensors")[key].equal(start[key]))
        }

    monkeypatch.setattr(DevSet, "score_model", score)
    stop_at_step_7(train, tmp_path, "reader", "--init", finished[0], "--dev", samples.DEV)
    log = train("--out", tmp_path, "--init", finished[0], "--dev", samples.TRAIN).stderr
    assert "resuming after step 6" in log and "reader: keeping the weights of step 0" in log
    assert_same_weights(tmp_path, finished[0], "reader.")


def test_a_scaled_batch_has_a_rate_to_match_and_a_run_keeps_the_scale_that_it_began_with(train, tmp_path):
    settings = (
        "--set",
        "reader.heads=mlp",
        "--set",
        "reader_training.epochs=8",
        "--set",
        "reader_training.warmup=0",
    )
    stop_at_step_7(train, tmp_path, "reader", *settings, "--set", "batch_scale=4")
    assert (
        "resuming after step 6 of 8"
        in train("--out", tmp_path, *settings, "--set", "batch_scale=auto").stderr
    )
    assert curve(tmp_path, "reader", "learning_rate")[1] == pytest.approx(2 * 2e-3)
    reader = Pipeline.from_pretrained(tmp_path).reader
    assert not any(isinstance(module, torch.nn.LSTM) for module in reader.modules())


def test_a_run_deletes_only_its_own_files(train, tmp_path):
    stop_at_step_7(train, tmp_path, "reader", "--dev", samples.DEV)
    names = ("notes.txt", "reader/step-best.safetensors", "mine/model.safetensors", ".draft.partial")
    mine = {tmp_path / "checkpoints" / name: b"mine" for name in names}
    for path, content in mine.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    for _ in range(2):
        train("--out", tmp_path, "--dev", samples.DEV)
        assert contents(tmp_path / "checkpoints") == mine
