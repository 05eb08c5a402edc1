"""Dividing a training step or a prediction among its stages as it runs, so that the shares add up."""

import time
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from amgn.readers.amgn.model import AMGNReader
from amgn.readers.amgn.updates import Updates
from amgn_kernels.bench.timing import DEVICE, Run, synchronize


class _Timeline:
    def __init__(self) -> None:
        self.marks: list[tuple[str, Any]] = []

    def mark(self, stage: str) -> None:
        """From now on, time goes to this stage. On a GPU, now is when its queue gets here."""
        if DEVICE.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self.marks.append((stage, event))
        else:
            self.marks.append((stage, time.perf_counter()))

    def cross(self, stage: str, tensor: Tensor) -> None:
        """The forward pass enters a stage with `tensor`, so the backward pass leaves it there."""
        before = self.marks[-1][0]
        tensor.register_hook(lambda _: self.mark(before))
        self.mark(stage)

    def milliseconds(self) -> dict[str, float]:
        synchronize()
        totals: Any = Counter()
        for (stage, start), (_, end) in pairwise(self.marks):
            totals[stage] += start.elapsed_time(end) if DEVICE.type == "cuda" else 1e3 * (end - start)
        return totals


def split_by_stage(reader: AMGNReader, run: Run) -> dict[str, float]:
    """The milliseconds that each stage takes of `run`, with its backward pass."""
    line = _Timeline()

    def enters(module: nn.Module, stage: str) -> Any:
        return module.register_forward_pre_hook(lambda _, args: line.cross(stage, args[0]))

    def leaves(module: nn.Module, stage: str) -> Any:
        return module.register_forward_hook(lambda _, args, output: line.cross(stage, output))

    updates = [module for module in reader.modules() if isinstance(module, Updates)]
    embeddings = reader.encoder.get_input_embeddings().weight  # Its gradient is the last to arrive.
    hooks = [
        reader.encoder.register_forward_pre_hook(lambda *_: line.mark("encoder")),
        enters(reader.bi_attention, "bi-attention and pooling"),
        enters(reader.reasoning, "the rest of reasoning"),
        *(enters(module, "graph updates") for module in updates),
        *(leaves(module, "the rest of reasoning") for module in updates),
        leaves(reader.reasoning, "heads, cascade and loss"),
        embeddings.register_post_accumulate_grad_hook(lambda _: line.mark("optimizer and copies")),
    ]
    synchronize()
    line.mark("optimizer and copies")
    run()
    line.mark("")
    for hook in hooks:
        hook.remove()
    return line.milliseconds()


def split_prediction(selector: nn.Module, reader: AMGNReader, run: Run) -> dict[str, float]:
    """The milliseconds that each stage takes of `run`. A stage inside another counts only for itself."""
    line = _Timeline()

    def timed(stage: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            outer = line.marks[-1][0]
            line.mark(stage)
            result = function(*args, **kwargs)
            line.mark(outer)
            return result

        return call

    stages = [
        ("selector", selector, "select"),
        ("tokens, mentions and graph", reader, "row"),
        ("heads and cascade", reader, "forward"),
        ("encoder", reader.encoder, "forward"),
        *(("bi-attention and pooling", part, "forward") for part in (reader.bi_attention, reader.pooling)),
        ("the rest of reasoning", reader.reasoning, "forward"),
        *(("graph updates", part, "forward") for part in reader.modules() if isinstance(part, Updates)),
    ]
    with ExitStack() as stack:
        for stage, owner, method in stages:
            stack.enter_context(mock.patch.object(owner, method, timed(stage, getattr(owner, method))))
        synchronize()
        line.mark("batching, decoding and chains")
        run()
        line.mark("")
    return line.milliseconds()
