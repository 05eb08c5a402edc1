"""Real DeepSpeed on two CPU ranks over loopback. zero_jobs.py runs the jobs."""

import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from amgn.errors import UserError
from amgn_train.ranks import Ranks
from amgn_train.recipe import load_recipe
from tests import samples

pytest.importorskip("deepspeed")

from amgn_train.engines import zero
from tests.train import zero_jobs as jobs

pytestmark = pytest.mark.xdist_group("deepspeed")
ALONE = Ranks(samples.CPU)


def launch(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
        "PATH": path,
    }
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.is_available() else {}
    command = [sys.executable, "-m", *map(str, command)]
    return subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    own = {
        "train_batch_size": "auto",
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    (folder / "deepspeed.json").write_text(json.dumps(own))
    samples.save_encoder(folder / "encoder")
    jobs.train(jobs.ADAM, ALONE, save=folder / "halfway-alone")
    done = launch("tests.train.zero_jobs", folder)
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


@pytest.mark.parametrize("name", jobs.CONFIGURATIONS)
def test_two_ranks_match_one_process(folder, name):
    settings = (setting.format(folder=folder) for setting in jobs.CONFIGURATIONS[name])
    same_maths = [s for s in settings if s.startswith(("max_grad_norm", "reader.", "selector.", "graph."))]
    assert_matches_one_process(folder / f"{name}.safetensors", same_maths, name.partition("-")[0])


@pytest.mark.parametrize(("kind", "part", "stage", "precision"), jobs.PARTS)
def test_each_readers_parts_match_one_process(folder, kind, part, stage, precision):
    result = folder / f"{kind}-{part}-{stage}.safetensors"
    assert_matches_one_process(result, [f"reader.kind={kind}"], precision, part)


def assert_matches_one_process(result, settings, precision, part=""):
    train = partial(jobs.train, [*jobs.PLAIN, *settings], ALONE, part=part)
    expected, found = train(), load_file(result)
    if precision not in ("bf16", "fp16"):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
        return
    torch.testing.assert_close(found.pop("losses"), expected.pop("losses"), rtol=0.01, atol=0)
    moved, error = (
        torch.cat([(other[key] - expected[key]).flatten() for key in found]).norm()
        for other in (train(batches=[]), found)
    )
    # Rounding flips ReLUs and maxima. A wrong gradient scale would give 0.5 or more.
    assert error < (0.3 if precision == "bf16" else 0.15) * moved


def test_a_reader_of_two_parts_is_the_same_from_two_ranks(folder):
    with pytest.raises(SystemExit, match="0"):
        jobs.command(folder / "two-parts-alone", *jobs.TWO_PARTS)
    two, one = (load_file(folder / run / "model.safetensors") for run in ("two-parts", "two-parts-alone"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-4)


def weights(result):
    return {name: value for name, value in result.items() if name != "losses"}


@pytest.mark.parametrize(("stage", "precision"), jobs.RESUMED)
def test_resuming_gives_the_same_bits(folder, stage, precision):
    whole, resumed = (
        load_file(folder / f"{kind}-{precision}-{stage}.safetensors") for kind in ("whole", "resumed")
    )
    assert len(resumed["losses"]) == 2
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


def test_resuming_on_another_number_of_ranks(folder):
    expected = weights(jobs.train(jobs.ADAM, ALONE))
    from_two = [jobs.train(jobs.ADAM, ALONE, resume=folder / f"halfway-fp32-{stage}") for stage in (1, 3)]
    for found in (*from_two, load_file(folder / "from-one-process.safetensors")):
        torch.testing.assert_close(weights(found), expected, rtol=0, atol=1e-4)


def test_ten_sigkills_change_nothing(folder):
    kills = json.loads((folder / "kills.json").read_text())
    assert len(kills) == 10 and sum(kill["mid_save"] for kill in kills) >= 3
    assert {kill["stage"] for kill in kills} == {"selector", "reader"} and max(
        kill["kept"] for kill in kills
    ) <= 6
    killed, uninterrupted = (
        load_file(folder / run / "model.safetensors") for run in ("killed", "uninterrupted")
    )
    torch.testing.assert_close(killed, uninterrupted, rtol=0, atol=0)
    assert not [*(folder / "killed").rglob("*.partial"), *(folder / "killed").rglob("step-*")]


def launcher(name, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "--master_addr", "127.0.0.1", "--master_port", probe.getsockname()[1]
    start = {
        "deepspeed": ["deepspeed.launcher.runner", "--num_gpus", 2, *address, "--module"],
        "torchrun": ["torch.distributed.run", "--nproc_per_node", 2, *address, "-m"],
    }[name]
    return launch(*start, "amgn_train", "--recipe", "tiny", "--train", samples.TRAIN, *arguments)


def test_the_deepspeed_launcher_trains_and_scores_each_dev_question_once(folder):
    from amgn import Pipeline

    out = folder / "launched"
    done = launcher(
        "deepspeed", "--dev", samples.DEV, "--out", out, "--set", "zero_stage=3", "--set", "precision=bf16"
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert json.loads((out / "dev_scores.json").read_text())["questions"] == 5
    answers = {
        p.id: p.answer for p in Pipeline.from_pretrained(out, "cpu").predict(samples.examples(samples.DEV))
    }
    assert json.loads((out / "dev_predictions.json").read_text())["answer"] == answers


def test_divergence_under_torchrun_ends_the_job_with_its_cause(folder):
    out = folder / "diverged"
    done = launcher("torchrun", "--out", out, "--set", "reader_training.learning_rate=1e30")
    assert done.returncode != 0 and "error: the reader's loss is nan at step 2" in done.stderr
    assert (out / "checkpoints/selector.safetensors").exists() and not (out / "config.json").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"optimizer": {"type": "Adam"}}, "recipe decides"),
        ({"train_batch_size": 7}, "recipe decides"),
        ({"fp16": {"enabled": True}}, "disagrees with precision"),
        ({"zero_optimization": {"stage": 0}}, "stage 1, 2 or 3"),
        ({"zero_optimization": {"stge": 2}}, "DeepSpeed refuses"),
        ({"gradient_clipping": 1}, "disagrees with max_grad_norm"),
        ([], "must hold a JSON object"),
    ],
)
def test_a_deepspeed_file_that_cannot_work_is_refused(tmp_path, content, cause):
    (tmp_path / "own.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=cause):
        zero.check_settings(load_recipe("tiny", [f"deepspeed_config={tmp_path}/own.json", "max_grad_norm=2"]))
