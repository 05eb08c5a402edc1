"""Two-rank jobs under real DeepSpeed, on the CPU: `python -m tests.train.zero_jobs FOLDER`.

Imports cost far more than these jobs, so this process makes them once and forks the ranks.
"""

import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import time
from importlib import import_module
from pathlib import Path

import deepspeed
import psutil
import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from safetensors.torch import save_file

from amgn.readers import READERS, reader_type
from amgn.saving.checkpoint import save_tensors
from amgn.utils.process import lasting_imports
from amgn_train import cli
from amgn_train.checkpoints import restore_weights
from amgn_train.data import states
from amgn_train.ranks import join
from amgn_train.recipe_loading import load_recipe
from amgn_train.trainer import Trainer
from tests import samples
from tests.train.stages import reader_stage, selector_stage, with_a_nan

# SGD, since Adam hides a wrong gradient scale, and for the same reason no clipping unless it is the subject.
PLAIN = [
    *("optimizer=sgd", "reader.dropout=0", "max_grad_norm=1e9"),
    *("reader_training.learning_rate=0.001", "reader_training.batch_size=5"),
]
# The second rank gets only yes/no questions, then none at all.
BATCHES = [[0, 1, 3, 2, 6], [4, 5, 7, 10, 12], [8], [9, 11, 0]]
CONFIGURATIONS = {
    **{
        f"{p}-{stage}": [f"precision={p}", f"zero_stage={stage}"]
        for p in ("fp32", "bf16", "fp16")
        for stage in (1, 2, 3)
    },
    **{f"accumulated-{stage}": [f"zero_stage={stage}", "micro_batch_size=1"] for stage in (1, 2, 3)},
    **{f"offloaded-{stage}": [f"zero_stage={stage}", "offload_optimizer=true"] for stage in (2, 3)},
    **{f"clipped-{stage}": [f"zero_stage={stage}", "max_grad_norm=0.5"] for stage in (1, 3)},
    **{
        f"bf16-accumulated-{s}": [f"zero_stage={s}", "precision=bf16", "micro_batch_size=1"]
        for s in (1, 2, 3)
    },
    "mlp heads, as on a GPU": ["zero_stage=2", "pad_lengths=true", "reader.heads=mlp"],
    "blocks larger than a bucket": ["deepspeed_config={folder}/buckets.json", "micro_batch_size=2"],
    "recomputed": ["zero_stage=3", "gradient_checkpointing=true"],
    "shared projection": ["zero_stage=3", "reader.projection=global"],
    "adapters": ["zero_stage=2", "reader.encoder={folder}/encoder", "reader.adapter_rank=2"],
    "two-hop adapters": [
        *(
            "zero_stage=3",
            "selector.kind=two-hop",
            "selector.encoder={folder}/encoder",
            "selector.adapter_rank=2",
        )
    ],
    "wide schema": ["deepspeed_config={folder}/deepspeed.json", *samples.WIDE_SCHEMA],
    "attention loss": ["zero_stage=3", "reader.chain_weight=0.5", "reader.abstain=true"],
    "bf16-wide": ["zero_stage=1", "precision=bf16", *samples.WIDE_SCHEMA],
    "own json": ["deepspeed_config={folder}/deepspeed.json"],
}
# Every other reader's parts, at each stage's way of dividing them.
PARTS = [
    (kind, part, stage, precision)
    for kind in READERS
    for part in reader_type(kind).parts
    for stage, precision in ((2, "fp32"), (3, "fp32"), (1, "bf16"))
    if kind != "amgn"
]
# Gradient checkpointing is on at stages 2 and 3, where the family has it.
FAMILIES = [(f, part, stage) for f in samples.FAMILIES for part in ("selector", "") for stage in (1, 2, 3)]
NOT_FINITE = [(1, "fp32"), (1, "bf16"), (2, "bf16"), (3, "bf16"), (2, "fp16")]
TWO_PARTS = [
    "reader.kind=decomprc",
    "reader.decomposition_repeats=1",
    "reader_training.epochs=1",
    "reader.dropout=0",
]
TWO_PARTS += ["optimizer=sgd", "reader_training.max_steps=3", "selector_training.max_steps=2"]
FROZEN = [("amgn", 3), ("dfgn", 2), ("qfe", 1)]
RESUMED = [(1, "fp32"), (2, "fp16"), (3, "fp32"), (3, "bf16")]
ADAM = [*PLAIN, "optimizer=bertadam", "reader_training.learning_rate=1e-3"]


def train(settings, ranks, batches=BATCHES, resume=None, save=None, part=""):
    recipe = load_recipe("tiny", settings)
    selects = part == "selector" or recipe.selector.kind == "two-hop"
    stage = selector_stage(recipe) if selects else reader_stage(recipe, part)
    if resume:
        restore_weights(stage.model, resume)
    trainer = Trainer(stage, recipe, ranks)
    done = trainer.state.restore(resume) if resume else 0
    for step, batch in enumerate(batches[done:], done + 1):
        trainer.step(step, trainer.load(batch), 1.0)
        if save and step == 2:
            snapshot = trainer.state.snapshot(step)
            if ranks.is_main:
                save_tensors(save, *snapshot)
            ranks.wait()
    result = trainer.state.weights() | {"losses": torch.tensor([step.loss for step in trainer.read_steps()])}
    trainer.state.engine.close()
    return result


def parity(folder):
    # DeepSpeed allows fp16 only on CPUs that have it in hardware. Its code paths are the same without.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    # ZeRO-3 puts this in for good, and it rounds differently. So every job has it, as their baseline does.
    torch.nn.functional.linear = zero3_linear_wrap
    with join(load_recipe("tiny")) as ranks:

        def keep(name, result):
            if ranks.is_main:
                save_file(result, folder / f"{name}.safetensors")

        for name, settings in CONFIGURATIONS.items():
            keep(name, train([*PLAIN, *(setting.format(folder=folder) for setting in settings)], ranks))
        for kind, part, stage, precision in PARTS:
            settings = [*PLAIN, f"reader.kind={kind}", f"zero_stage={stage}", f"precision={precision}"]
            keep(f"{kind}-{part}-{stage}", train(settings, ranks, part=part))
        for family, part, stage in FAMILIES:
            settings = [*PLAIN, *samples.family_settings(folder / family)]
            # That file has ZeRO-3 divide even the smallest weights.
            settings += [f"deepspeed_config={folder}/deepspeed.json" if stage == 3 else f"zero_stage={stage}"]
            settings += [f"gradient_checkpointing={stage > 1 and family != 'albert'}"]
            keep(f"{family}-{part}-{stage}", train(settings, ranks, BATCHES[:2], part=part))
        endings = {
            f"{precision}-{stage}": with_a_nan(
                [*ADAM, f"zero_stage={stage}", f"precision={precision}"], ranks
            )
            for stage, precision in NOT_FINITE
        }
        (folder / f"not-finite-{ranks.rank}.json").write_text(json.dumps(endings))
        for stage, precision in RESUMED:
            settings, name = [*ADAM, f"zero_stage={stage}", f"precision={precision}"], f"{precision}-{stage}"
            keep(f"whole-{name}", train(settings, ranks, save=folder / f"halfway-{name}"))
            keep(f"resumed-{name}", train(settings, ranks, resume=folder / f"halfway-{name}"))
        keep("from-one-process", train([*ADAM, "zero_stage=3"], ranks, resume=folder / "halfway-alone"))


def arguments(out, *settings):
    settings = ["checkpoint_steps=1", "optimizer=bertadam", "reader_training.epochs=4", *settings]
    fixed = ["--recipe", "tiny", "--train", samples.TRAIN, "--out", str(out)]
    return [*fixed, *(part for setting in settings for part in ("--set", setting))]


def command(out, *settings):
    cli.app(arguments(out, *settings))


def tagged(folder):
    """Settings of a short run in which the ranks share out tagging and scoring."""
    steps = [f"{stage}_training.max_steps=2" for stage in ("selector", "reader")]
    return [*steps, f"graph.mentions=hf:{folder}/tagger", f"dev={samples.DEV}"]


def frozen(folder, kind, cache):
    """Settings of a short run above a frozen encoder, whose states go to a cache of that name."""
    steps = [f"{stage}_training.max_steps=3" for stage in ("selector", "reader")]
    reader = [
        f"reader.kind={kind}",
        f"reader.encoder={folder}/encoder",
        "reader.frozen=true",
        "reader.dropout=0",
    ]
    return [*steps, *reader, "optimizer=sgd", "checkpoint_steps=9", f"cache_dir={folder}/caches/{cache}"]


def frozen_runs(folder):
    states.SHARD = 4  # So that both ranks have some to encode.
    for kind, stage in FROZEN:
        settings = [*frozen(folder, kind, "frozen"), f"zero_stage={stage}", "prefetch=true"]
        cli.app(arguments(folder / f"frozen-{kind}", *settings), standalone_mode=False)


def start(job, *args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def rank(index):
        os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE="2", LOCAL_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.fsync = lambda file, sync=os.fsync: (time.sleep(0.03), sync(file))  # Widens the window of a save.
        job(*args)

    processes = [multiprocessing.get_context("fork").Process(target=rank, args=[index]) for index in range(2)]
    for process in processes:
        process.start()
    return processes


def finish(processes):
    for process in processes:
        process.join(1800)
    if [process.exitcode for process in processes] != [0, 0]:
        for process in processes:
            process.kill()
        sys.exit("a rank failed")


def kill_ten_times(out):
    """Each start runs to a new checkpoint or two, and dies in a save or at a random moment after."""
    rng, kills = random.Random(0), []

    def present(pattern):
        # Not rglob, which fails if a folder is renamed under it.
        return {Path(root, n) for root, _, names in os.walk(out) for n in names if Path(n).match(pattern)}

    for attempt in range(10):
        seen, wanted = present("step-*"), rng.randint(1, 2)
        processes, target = start(command, out), len(seen) + wanted
        while len(seen) < target or (attempt % 2 and not present(".step-*.partial")):
            if not all(process.is_alive() for process in processes):
                finish(processes)
                sys.exit("the run ended before it was killed")
            seen |= present("step-*")
            time.sleep(0.003)
        time.sleep(0 if attempt % 2 else rng.uniform(0, 0.1))
        for process in processes:
            os.kill(process.pid, signal.SIGKILL)
        for process in processes:
            process.join()
        newest = max(
            present("step-*"), key=lambda path: (path.parent.name == "reader", path.name), default=out
        )
        kills.append(
            {
                "mid_save": bool(present(".step-*.partial")),
                "stage": newest.parent.name,
                "kept": len(present("step-*")),
            }
        )
    return kills


def terminate(out):
    """SIGTERM for one rank and its data loader, as a launcher sends it. Returns the ranks' statuses."""
    processes = start(command, out, "checkpoint_steps=3", "prefetch=true")
    while not list(out.glob("checkpoints/selector/step-*")) and all(p.is_alive() for p in processes):
        time.sleep(0.003)
    second = psutil.Process(processes[1].pid)
    for process in (*second.children(), second):
        process.terminate()
    for process in processes:
        process.join(1800)
    return [process.exitcode for process in processes]


if __name__ == "__main__":
    with lasting_imports():  # With those that DeepSpeed and pyarrow make on first use.
        for module in ("amgn_train.run", "deepspeed.runtime.zero.muon.muon_optimizer", "pandas"):
            import_module(module)
        samples.features()
    folder = Path(sys.argv[1])
    finish(start(parity, folder))
    finish(start(command, folder / "two-parts", *TWO_PARTS, "zero_stage=3"))
    finish(start(frozen_runs, folder))
    finish(start(command, folder / "one-node", *tagged(folder)))
    finish(start(command, folder / "uninterrupted"))
    (folder / "kills.json").write_text(json.dumps(kill_ten_times(folder / "killed")))
    finish(start(command, folder / "killed"))
    statuses = terminate(folder / "terminated")
    shutil.copytree(folder / "terminated", folder / "as-terminated")
    (folder / "statuses.json").write_text(json.dumps(statuses))
    finish(start(command, folder / "terminated"))
