"""One rank of checked runs: `amgn-train` itself, with a plain float32 loop beside each stage.

Its one argument is JSON: each run's command line, and the reader's step after which it is killed, if any.
"""

import copy
import json
import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed
import numpy as np
import torch
from torch import nn

from amgn_kernels import GroupUpdate
from amgn_train import cli, stages
from amgn_train.checkpoints import Checkpoints
from amgn_train.data.batches import BatchOrder
from amgn_train.data.loading import to_device
from amgn_train.loop import fit
from amgn_train.optimizers import build_optimizer, rate_factor
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe
from amgn_train.trainer import Stage, Trainer
from bench.launched.curves import curve

_AT_ONCE = 4


def plain_losses(model: Any, stage: Stage, recipe: Recipe, skipped: Collection[int]) -> list[float]:
    """Each step's loss in float32 on the reference op, with no update in the steps `skipped`."""
    device, schedule = next(model.parameters()).device, stage.schedule
    for module in model.train().modules():
        if isinstance(module, GroupUpdate):
            module.backend = "reference"
    optimizer, steps, losses = build_optimizer(model, recipe, schedule, device), schedule.max_steps or 0, []
    for step, batch in enumerate(
        BatchOrder(stage.lengths, schedule.batch_size, recipe.seed).between(0, steps)
    ):
        optimizer.zero_grad()
        losses.append(0.0)
        for part in np.array_split(batch, -(-len(batch) // _AT_ONCE)):
            inputs = to_device(stage.load(part.tolist()), device)
            with torch.set_grad_enabled(step + 1 not in skipped):
                loss = model.loss(model(inputs), inputs).sum() / len(batch)
                if loss.requires_grad:
                    loss.backward()
            losses[-1] += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor(step, steps, schedule.warmup)
        optimizer.step()
    return losses


def _checked_fit(
    kill_after: int | None,
    stage: Stage,
    recipe: Recipe,
    ranks: Ranks,
    saved: Checkpoints,
    logs: Path,
    best: Any,
) -> Any:
    start, step = copy.deepcopy(stage.model) if ranks.is_main else None, Trainer.step

    def write_expected(skipped: Collection[int]) -> None:
        if start:
            model, every = start.to(ranks.device), range(1, (stage.schedule.max_steps or 0) + 1)
            expected = {"untrained": plain_losses(model, stage, recipe, every)}
            expected["plain"] = plain_losses(model, stage, recipe, skipped)
            logs.with_suffix(".json").write_text(json.dumps(expected))
        ranks.wait()

    def step_or_die(trainer: Trainer, number: int, *arguments: Any, **options: Any) -> None:
        step(trainer, number, *arguments, **options)
        if number == kill_after:  # One step has been taken since the checkpoint, and is lost.
            write_expected(())
            while not saved.path(number).exists():
                time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)

    with ExitStack() as stack:
        if stage.name == "reader":
            stack.enter_context(mock.patch.object(Trainer, "step", step_or_die))
        weights = fit(stage, recipe, ranks, saved, logs, best)
    write_expected(curve(logs, "loss").keys() - curve(logs, "gradient_norm").keys() if ranks.is_main else ())
    return weights


def main() -> None:
    if not torch.cuda.is_available():  # DeepSpeed refuses fp16 on most CPUs, though it runs the same code.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    for arguments, kill_after in json.loads(sys.argv[-1]):
        with mock.patch.object(stages, "fit", partial(_checked_fit, kill_after)):
            cli.app(arguments, standalone_mode=False)


if __name__ == "__main__":
    main()
