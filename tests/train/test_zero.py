"""Real DeepSpeed on two CPU ranks over loopback. zero_jobs.py runs the jobs."""

import copy
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from filelock import FileLock
from pyarrow import feather
from safetensors.torch import load_file
from torch.nn import functional as F

from amgn.errors import UserError
from amgn.nn.speedups import skip_padding
from amgn_train.engines.base import DTYPES, INITIAL_LOSS_SCALE
from amgn_train.optimizers import build_optimizer
from amgn_train.ranks import Ranks
from amgn_train.recipe_loading import load_recipe
from bench.launched.curves import curve
from tests import samples
from tests.train.stages import reader_stage

pytest.importorskip("deepspeed")

from deepspeed.runtime.zero.linear import zero3_linear_wrap

from amgn_train.engines import zero
from tests.train import zero_jobs as jobs

pytestmark = pytest.mark.xdist_group("deepspeed")
ALONE = Ranks(samples.CPU)


def start(*command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
        "PATH": path,
        **variables,
    }
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.is_available() else {}
    command = [sys.executable, "-m", *map(str, command)]
    return subprocess.Popen(
        command, env=environment, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        stderr = process.communicate(timeout=3000)[1]
    finally:
        process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, stderr=stderr)


def launch(*command):
    return finish(start(*command))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    own = {
        "train_batch_size": "auto",
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    (folder / "deepspeed.json").write_text(json.dumps(own))
    (folder / "buckets.json").write_text('{"zero_optimization": {"reduce_bucket_size": 1000}}')
    samples.save_encoder(folder / "encoder")
    for family in samples.FAMILIES:
        samples.save_family(folder / family, family)
    samples.save_tagger(folder / "tagger")
    (folder / "caches").mkdir()
    jobs.train(jobs.ADAM, ALONE, save=folder / "halfway-alone")
    places = {"AMGN_CACHE": str(folder / "caches/shared"), "TORCH_EXTENSIONS_DIR": str(folder / "extensions")}
    done = finish(start("tests.train.zero_jobs", folder, **places))
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def test_deepspeed_compiles_nothing(folder):
    assert not (folder / "extensions").exists()


@pytest.mark.parametrize("name", jobs.CONFIGURATIONS)
def test_two_ranks_match_one_process(folder, name):
    settings = (setting.format(folder=folder) for setting in jobs.CONFIGURATIONS[name])
    same_maths = [s for s in settings if s.startswith(("max_grad_norm", "reader.", "selector.", "graph."))]
    assert_matches_one_process(folder / f"{name}.safetensors", same_maths, name.partition("-")[0])


@pytest.mark.parametrize(("kind", "part", "stage", "precision"), jobs.PARTS)
def test_each_readers_parts_match_one_process(folder, kind, part, stage, precision):
    result = folder / f"{kind}-{part}-{stage}.safetensors"
    assert_matches_one_process(result, [f"reader.kind={kind}"], precision, part)


@pytest.mark.parametrize(("family", "part", "stage"), jobs.FAMILIES)
def test_each_family_of_encoders_matches_one_process(folder, family, part, stage):
    expected = in_one_process(tuple(samples.family_settings(folder / family)), part, steps=2)
    torch.testing.assert_close(
        load_file(folder / f"{family}-{part}-{stage}.safetensors"), expected, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(("stage", "precision"), jobs.NOT_FINITE)
def test_one_ranks_nan_gradient_ends_the_run_on_all_unless_loss_scaling_skips_it(folder, stage, precision):
    for rank in (0, 1):
        ending = json.loads((folder / f"not-finite-{rank}.json").read_text())[f"{precision}-{stage}"]
        assert ending == [[2], 1] if precision == "fp16" else "gradients are not finite at step 2" in ending


@pytest.mark.parametrize(("passes", "types"), [(1, None), (2, {"grad_accum_dtype": "fp32"})])
def test_passes_are_summed_in_float32(passes, types):
    assert zero.deepspeed_config(load_recipe("paper"), passes).get("data_types") == types


@cache
def in_one_process(settings, part, steps=None):
    return jobs.train([*jobs.PLAIN, *settings], ALONE, jobs.BATCHES[:steps], part=part)


@cache
@mock.patch.object(F, "linear", zero3_linear_wrap)
def by_hand_in_half(settings, part, precision, passes, passes_first):
    """Half-precision passes over the two ranks' micro-batches, and SGD on float32 copies of the weights."""
    recipe = load_recipe("tiny", [*jobs.PLAIN, *settings])
    stage, scale = reader_stage(recipe, part), INITIAL_LOSS_SCALE if precision == "fp16" else 1
    exact = stage.model.train()
    for encoder in exact.pretrained()[:1]:
        skip_padding(encoder)  # As in training, so that both round alike.
    optimizer = build_optimizer(exact, recipe, recipe.reader_training, samples.CPU)
    start = {name: value.detach().clone() for name, value in exact.named_parameters()}
    for batch in jobs.BATCHES:
        half = copy.deepcopy(exact).to(DTYPES[precision])
        shares = []
        for share in np.array_split(batch, 2 * passes):
            inputs = stage.load(share.tolist() or [0])
            loss = half.loss(half(inputs), inputs).sum() * (bool(len(share)) / len(batch)) * scale
            shares.append(torch.autograd.grad(loss, list(half.parameters())))
        for parameter, gradients in zip(exact.parameters(), zip(*shares, strict=True), strict=True):
            # Passes are summed in float32 and ranks in 16 bits. Stage 1 sums the passes first.
            both = torch.stack(gradients).unflatten(0, (passes, 2))
            both = both.float().sum(0, keepdim=True).to(both.dtype) if passes_first else both
            parameter.grad = (both[:, 0] + both[:, 1]).float().sum(0) / scale
        optimizer.step()
    return start, {name: value.detach() for name, value in exact.named_parameters()}


def assert_matches_one_process(result, settings, precision, part=""):
    expected, found = in_one_process(tuple(settings), part), load_file(result)
    if precision not in ("bf16", "fp16"):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
        return
    torch.testing.assert_close(found["losses"], expected["losses"], rtol=0.01, atol=0)
    accumulation = (3, result.stem.endswith("-1")) if "accumulated" in result.stem else (1, False)
    start, baseline = by_hand_in_half(tuple(settings), part, precision, *accumulation)
    moved, error = (
        torch.cat([(other[key] - baseline[key]).flatten() for key in baseline]).norm()
        for other in (start, found)
    )
    # Stage 3 rounds its gradients differently, which flips ReLUs and maxima. A wrong scale would give 0.5.
    assert error <= (0.1 if result.stem.endswith("-3") else 0.01) * moved


def test_a_reader_of_two_parts_is_the_same_from_two_ranks(folder):
    with pytest.raises(SystemExit, match="0"):
        jobs.command(folder / "two-parts-alone", *jobs.TWO_PARTS)
    two, one = (load_file(folder / run / "model.safetensors") for run in ("two-parts", "two-parts-alone"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", dict(jobs.FROZEN))
def test_a_run_above_a_frozen_encoder_is_the_same_from_two_ranks(folder, kind):
    with pytest.raises(SystemExit, match="0"):
        jobs.command(folder / f"alone-{kind}", *jobs.frozen(folder, kind, "alone"))
    two, one = (load_file(folder / f"{run}-{kind}/model.safetensors") for run in ("frozen", "alone"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-5)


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


def test_sigterm_for_one_rank_stops_both_with_a_checkpoint_of_their_last_step(folder):
    assert json.loads((folder / "statuses.json").read_text()) == [143, 143]
    stage = min((folder / "as-terminated/logs").iterdir()).name  # The reader, if it had begun.
    newest = max((folder / "as-terminated/checkpoints" / stage).glob("step-*"))
    assert int(newest.stem[5:]) == max(curve(folder / "as-terminated/logs" / stage, "loss"))
    resumed, whole = (
        load_file(folder / run / "model.safetensors") for run in ("terminated", "uninterrupted")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "--master_addr", "127.0.0.1", "--master_port", probe.getsockname()[1]


def test_two_nodes_with_their_own_caches_and_one_delayed_end_with_the_weights_of_one_node(folder):
    caches, address = [folder / f"caches/{node}" for node in (0, 1)], free_address()
    caches[1].mkdir()
    command = "-m", "amgn_train", *jobs.arguments(folder / "two-nodes", *jobs.tagged(folder))
    tables = {path.name for path in (folder / "caches/shared").glob("selector-*.arrow")}
    with ExitStack() as held:
        # The second node cannot prepare its pairs until the first has been waiting with its own.
        for name in tables:
            held.enter_context(FileLock((caches[1] / name).with_suffix(".lock")))
        nodes = [
            start(
                *("torch.distributed.run", "--nnodes", 2, "--node_rank", node, *address, *command),
                AMGN_CACHE=str(cache),
            )
            for node, cache in enumerate(caches)
        ]
        while not list(caches[0].glob("selector-*.arrow")) and all(node.poll() is None for node in nodes):
            time.sleep(0.1)
        time.sleep(1)
        was_delayed = not list(caches[1].glob("selector-*.arrow"))
    for done in ThreadPoolExecutor().map(finish, nodes):
        assert done.returncode == 0, done.stderr[-6000:]
    two, one = (load_file(folder / run / "model.safetensors") for run in ("two-nodes", "one-node"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-6)
    first, second = (
        {
            text
            for path in cache.glob("mentions-*/*.arrow")
            for text in feather.read_table(path)["text"].to_pylist()
        }
        for cache in caches
    )
    assert was_delayed and first and not first & second and abs(len(first) - len(second)) <= 1


def launcher(name, *arguments):
    address = free_address()
    program = {
        "deepspeed": ["deepspeed.launcher.runner", "--num_gpus", 2, *address, "--module"],
        "torchrun": ["torch.distributed.run", "--nproc_per_node", 2, *address, "-m"],
    }[name]
    return launch(*program, "amgn_train", "--recipe", "tiny", "--train", samples.TRAIN, *arguments)


def test_the_deepspeed_launcher_trains_and_scores_each_dev_question_once(folder):
    from amgn import Pipeline

    out = folder / "launched"
    done = launcher(
        "deepspeed",
        "--dev",
        samples.DEV,
        "--out",
        out,
        "--set",
        "zero_stage=3",
        "--set",
        "precision=bf16",
        "--set",
        "eval_steps=6",
        "--set",
        "batch_scale=auto",
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert json.loads((out / "dev_scores.json").read_text())["questions"] == 5
    assert json.loads((out / "run.json").read_text())["batch_scale"] == 2
    answers = {
        p.id: p.answer for p in Pipeline.from_pretrained(out, "cpu").predict(samples.examples(samples.DEV))
    }
    assert json.loads((out / "dev_predictions.json").read_text())["answer"] == answers


def test_divergence_under_torchrun_ends_the_job_with_its_cause(folder):
    out = folder / "diverged"
    settings = "reader_training.learning_rate=1e30", "selector_training.max_steps=1", "log_steps=5"
    done = launcher("torchrun", "--out", out, *(part for s in settings for part in ("--set", s)))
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
