"""One training step, for any part of a model, on any engine. It never waits for the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from amgn.errors import UserError
from amgn.nn.lstm import BiLSTM, CudaGraphs
from amgn.nn.speedups import join_projections, pack_frozen_layers, recompute_layers, skip_padding
from amgn.nn.trainable import Trainable, recording_terms
from amgn.utils.pretrained import without_cudnn_attention
from amgn_train import hardware
from amgn_train.checkpoints import TrainingState
from amgn_train.data.batches import accumulation_steps, micro_batches
from amgn_train.data.loading import pad_tokens, to_device
from amgn_train.engines.base import DTYPES, FP16_HOPELESS, Engine, autocast
from amgn_train.engines.local import LocalEngine
from amgn_train.optimizers import build_optimizer, set_step_count, step_count
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe, Schedule

Passes = list[tuple[Any, float]]  # This rank's micro-batches of one step, with the weight of their losses.


@dataclass(frozen=True)
class Stage:
    name: str
    model: Trainable
    schedule: Schedule
    lengths: np.ndarray  # Tokens in each example.
    load: Callable[[Sequence[int]], Any]  # Example indices -> a batch on the CPU.


class Step(NamedTuple):
    """What one step measured, over all ranks."""

    number: int  # From 1.
    loss: float
    terms: dict[str, float]  # Those of the loss that have names.
    gradient_norm: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.gradient_norm)


def _prepare_encoder(model: Trainable, recipe: Recipe, device: torch.device) -> None:
    encoder: Any = model.pretrained()[0]
    if device.type == "cpu" and not (recipe.pad_lengths or recipe.compile):
        skip_padding(encoder, first_token_only=model.first_token_only)
    elif not _divides_weights(recipe):
        join_projections(encoder)
    if recipe.gradient_checkpointing:
        recompute_layers(encoder)


def _divides_weights(recipe: Recipe) -> bool:
    """ZeRO-3 gathers a module's weights only while that module is called."""
    if not recipe.wants_deepspeed:
        return False
    from amgn_train.engines.zero import zero_stage

    return zero_stage(recipe) == 3


class Trainer:
    def __init__(self, stage: Stage, recipe: Recipe, ranks: Ranks) -> None:
        self._stage, self._ranks = stage, ranks
        self.recipe = hardware.for_device(recipe, ranks.device)
        self._max_length = recipe.encoders.get(stage.name, recipe.reader).max_length
        self._unread: dict[int, Tensor] = {}
        self._warm = False
        model = stage.model.to(ranks.device).train()
        if any(isinstance(module, PreTrainedModel) for module in model.pretrained()):
            _prepare_encoder(model, self.recipe, ranks.device)
        if hardware.packs_frozen_layers(self.recipe, ranks.device):
            pack_frozen_layers(model, DTYPES[self.recipe.precision])
        largest_batch = min(stage.schedule.batch_size, len(stage.lengths))
        size = self.recipe.micro_batch_size or self._fit_micro_batch(-(-largest_batch // ranks.world_size))
        self.recipe = recipe = self.recipe.model_copy(update={"micro_batch_size": size})
        self._parts = accumulation_steps(largest_batch, size, ranks.world_size)
        for module in model.modules():
            if recipe.compile and isinstance(module, GradientCheckpointingLayer):
                module.compile(dynamic=True)  # The encoder's layers are alike, so one is compiled for all.
            if recipe.cuda_graphs and ranks.device.type == "cuda" and isinstance(module, BiLSTM):
                module.graphs = CudaGraphs() if recipe.pad_lengths else None
        optimizer = build_optimizer(model, recipe, stage.schedule, ranks.device)
        engine: Engine
        if recipe.wants_deepspeed:
            from amgn_train.engines.zero import ZeroEngine

            engine = ZeroEngine(model, optimizer, recipe, ranks, self._parts)
        else:
            engine = LocalEngine(model, optimizer, recipe, ranks.device)
        self.state = TrainingState(model, optimizer, engine, ranks)
        # Optimizers make their state in their first step, and checkpoints need it there: take one that
        # changes nothing. A real first step might be skipped by loss scaling.
        self.step(0, self.load([]), rate=0.0)
        self.read_steps()
        self._warm = True
        set_step_count(optimizer, step_count(optimizer) - 1)

    def _fit_micro_batch(self, most: int) -> int:
        stage, ranks, longest = self._stage, self._ranks, int(self._stage.lengths.argmax())

        def forward(count: int) -> None:
            with autocast(ranks.device, self.recipe.precision):
                stage.model(to_device(self._collate([longest] * count), ranks.device))

        fitting = hardware.largest_micro_batch(stage.model, forward, hardware.free_bytes(ranks.device))
        size = min(most, *ranks.gather(fitting))
        ranks.say(f"{stage.name}: micro-batches of up to {size}")
        return size

    def _collate(self, indices: Sequence[int]) -> Any:
        batch = self._stage.load(indices)
        return pad_tokens(batch, self._max_length) if self.recipe.pad_lengths else batch

    def load(self, batch: Sequence[int] | np.ndarray) -> Passes:
        """This rank's share of a global batch, on the CPU."""
        # ZeRO trains wrong if a rank skips a pass, so an idle rank runs an example at weight zero.
        return [
            (self._collate(indices.tolist() or [0]), 1 / len(batch) if len(indices) else 0.0)
            for indices in micro_batches(batch, self._ranks.rank, self._ranks.world_size, self._parts)
        ]

    @without_cudnn_attention()  # Gradient checkpointing runs the layers again in the backward pass.
    def step(self, number: int, passes: Passes, rate: float) -> None:
        """Update the weights. What it measures stays on the device until `read_steps`."""
        ranks, engine = self._ranks, self.state.engine
        # Seeding each step leaves no random state to save.
        torch.manual_seed(
            int(np.random.SeedSequence([self.recipe.seed, number, ranks.rank]).generate_state(1)[0])
        )
        for group in self.state.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate
        totals: dict[str, Tensor] = {}

        def share(inputs: Any, weight: float, output: Any) -> Tensor:
            with recording_terms() as terms:
                losses = self._stage.model.loss(output, inputs)
            for name, values in (("", losses.detach()), *terms):
                value = values.sum() * weight
                totals[name] = totals[name] + value if name in totals else value
            return losses.sum() * weight

        for batch, weight in passes:
            inputs = to_device(batch, ranks.device)
            engine.accumulate(inputs, partial(share, inputs, weight))
        self._terms = list(totals)[1:]
        self._unread[number] = torch.stack([engine.update(), *totals.values()])

    def read_steps(self) -> list[Step]:
        """The steps since the last call. All ranks call this together.

        Raises:
            UserError: A loss or a gradient was not finite, and fp16's loss scaling does not mend it.
        """
        unread, self._unread = self._unread, {}
        shares, steps = self._ranks.gather(torch.stack(list(unread.values())).tolist()), []
        for number, rows in zip(unread, zip(*shares, strict=True), strict=True):
            _, loss, *terms = map(sum, zip(*rows, strict=True))
            step = Step(number + 1, loss, dict(zip(self._terms, terms, strict=True)), rows[0][0])
            self._check(step)
            self.state.skipped_steps += step.skipped
            steps.append(step)
        if self.state.engine.scaler_state().get("scale", 1) < 1:
            raise UserError(FP16_HOPELESS)
        return steps

    def _check(self, step: Step) -> None:
        name, fp16 = self._stage.name, self.recipe.precision == "fp16"
        where = f"at step {step.number}" if self._warm else "before the first step"
        if not math.isfinite(step.loss):
            advice = " Use precision=bf16." if fp16 else " Lower the learning rate." * self._warm
            raise UserError(f"the {name}'s loss is {step.loss} {where}.{advice}")
        # The first pass has a weight of zero, so no loss scale can mend it.
        if step.skipped and not (fp16 and self._warm):
            raise UserError(
                f"the {name}'s gradients are not finite {where}, though its loss is. Nothing after the "
                "last checkpoint was kept. Try precision=fp32, or report the fault."
            )
