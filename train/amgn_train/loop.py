"""The training loop, for the selector and the reader, on any engine."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amgn.errors import UserError
from amgn.nn.trainable import Trainable
from amgn.utils.progress import progress
from amgn_train.checkpoints import Checkpoints, TrainingState, restore_weights
from amgn_train.curves import open_curves
from amgn_train.data.batches import BatchOrder, accumulation_steps, micro_batches
from amgn_train.engines.base import Engine
from amgn_train.engines.local import LocalEngine
from amgn_train.optimizers import build_optimizer, rate_factor, set_step_count, step_count
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe, Schedule


@dataclass(frozen=True)
class Stage:
    name: str
    model: Trainable
    schedule: Schedule
    lengths: np.ndarray  # Tokens in each example.
    load: Callable[[Sequence[int]], Any]  # Example indices -> a batch on the device.


class Trainer:
    def __init__(self, stage: Stage, recipe: Recipe, ranks: Ranks) -> None:
        self._stage, self._recipe, self._ranks = stage, recipe, ranks
        model = stage.model.to(ranks.device).train()
        if recipe.gradient_checkpointing and model.pretrained():
            encoder: Any = model.pretrained()[0]
            encoder.gradient_checkpointing_enable({"use_reentrant": True})  # The kind that ZeRO-3 supports.
        optimizer = build_optimizer(model, recipe, stage.schedule, ranks.device)
        largest_batch = min(stage.schedule.batch_size, len(stage.lengths))
        self._parts = accumulation_steps(largest_batch, recipe.micro_batch_size, ranks.world_size)
        engine: Engine
        if recipe.wants_deepspeed:
            from amgn_train.engines.zero import ZeroEngine

            engine = ZeroEngine(model, optimizer, recipe, ranks, self._parts)
        else:
            engine = LocalEngine(model, optimizer, recipe, ranks.device)
        self.state = TrainingState(model, optimizer, engine, ranks)
        # Optimizers make their state in their first step, and checkpoints need it there: take one that
        # changes nothing. A real first step might be skipped by loss scaling.
        self.step(0, [], rate=0.0)
        set_step_count(optimizer, step_count(optimizer) - 1)

    def step(self, number: int, batch: Sequence[int] | np.ndarray, rate: float) -> float:
        """Update the weights from one global batch, and return its mean loss."""
        stage, ranks, engine = self._stage, self._ranks, self.state.engine
        # Seeding each step leaves no random state to save.
        torch.manual_seed(
            int(np.random.SeedSequence([self._recipe.seed, number, ranks.rank]).generate_state(1)[0])
        )
        for group in self.state.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate
        total = torch.zeros((), device=ranks.device)
        for part, indices in enumerate(micro_batches(batch, ranks.rank, ranks.world_size, self._parts)):
            # ZeRO trains wrong if a rank skips a pass, so an idle rank runs an example at weight zero.
            inputs = stage.load(indices.tolist() or [0])
            weight = 1 / len(batch) if len(indices) else 0.0
            loss = stage.model.loss(engine.forward(inputs), inputs).sum() * weight
            engine.backward(loss, last=part == self._parts - 1)
            total += loss.detach()
        mean = sum(ranks.gather(total.item()))
        if not math.isfinite(mean):
            advice = "Use precision=bf16." if self._recipe.precision == "fp16" else "Lower the learning rate."
            raise UserError(f"the {stage.name}'s loss is {mean} at step {number + 1}. {advice}")
        return mean


def fit(
    stage: Stage, recipe: Recipe, ranks: Ranks, checkpoints: Checkpoints, logs: Path
) -> dict[str, Tensor]:
    """Train from the newest whole checkpoint, if any. Returns the final weights, whole on the first rank."""
    schedule = stage.schedule
    order = BatchOrder(stage.lengths, schedule.batch_size, recipe.seed)
    steps = schedule.epochs * order.steps_per_epoch
    steps = min(steps, schedule.max_steps or steps)

    saved = checkpoints.newest(ranks)
    if saved:
        restore_weights(stage.model, saved)
    trainer = Trainer(stage, recipe, ranks)
    done = 0
    if saved:
        done = trainer.state.restore(saved)
        ranks.say(f"{stage.name}: resuming after step {done} of {steps}")

    with ExitStack() as stack:
        total, seen = order.examples_before(steps), order.examples_before(done)
        bar = stack.enter_context(progress(stage.name, total, done=seen, show=ranks.is_main))
        curves = stack.enter_context(open_curves(logs, done + 1)) if ranks.is_main else None
        smooth = None
        for step, batch in enumerate(order.between(done, steps), done + 1):
            started = time.perf_counter()
            rate = rate_factor(step - 1, steps, schedule.warmup)
            loss = trainer.step(step - 1, batch, rate)
            smooth = loss if smooth is None else 0.95 * smooth + 0.05 * loss
            bar.set_postfix_str(f"loss {smooth:.3f}", refresh=False)
            bar.update(len(batch))
            if curves:
                speed = len(batch) / (time.perf_counter() - started)
                curves.add(
                    step, loss=loss, learning_rate=rate * schedule.learning_rate, examples_per_second=speed
                )
            if step % recipe.checkpoint_steps == 0 and step < steps:
                trainer.state.save(checkpoints.path(step), step)
                if ranks.is_main:
                    checkpoints.prune(recipe.keep_checkpoints)
    weights = trainer.state.weights()
    trainer.state.engine.close()
    return weights
