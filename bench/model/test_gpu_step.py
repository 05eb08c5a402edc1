"""The step of `paper` and `paper-fast` on one GPU under ZeRO-2, with and without each faster setting."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import cache
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

from amgn.readers.amgn.model import AMGNReader
from amgn_kernels.bench.results import Results, hardware
from amgn_kernels.bench.timing import DEVICE, interleave
from amgn_train.ranks import join
from amgn_train.recipe import Recipe
from amgn_train.recipe_loading import load_recipe
from bench.model import synthetic
from bench.model.steps import Steps

_TARGETS = {"paper": 1.5, "paper-fast": 2.0}
_PEAKS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}  # NVIDIA's dense bf16 FLOP/s.
_TOLERANCE = 0.1  # Rounding to bf16 flips some ReLUs. A stale or missing gradient gives about 1.
_TINY = ["reader.node_dim=8", "reader_training.batch_size=2", "pad_lengths=true"]


@pytest.fixture(autouse=True)
def _on_a_gpu(rehearse: bool) -> Iterator[None]:
    if DEVICE.type != "cuda" and not rehearse:
        pytest.skip("this needs a GPU")
    pytest.importorskip("deepspeed")
    # A rehearsal traces both passes, and spares itself the compiler.
    with torch.compiler.set_stance(force_backend="aot_eager") if rehearse else nullcontext():
        yield
    gc.collect()  # An engine is held by reference cycles, with all its memory.


def _recipe(name: str, rehearse: bool, *settings: str) -> Recipe:
    return load_recipe(name, ["zero_stage=2", *_TINY * rehearse, *settings])


def _reader(recipe: Any, architecture: Any) -> AMGNReader:
    torch.manual_seed(0)
    with DEVICE:
        return AMGNReader(recipe.reader, recipe.graph, architecture, pretrained=False)


@cache
def _gradients(name: str, rehearse: bool, *settings: str) -> dict[str, Tensor]:
    """Each module's, summed over batches of several lengths: what SGD moves a two-layer reader by."""
    plain = "optimizer=sgd", "weight_decay=0", "max_grad_norm=1e9", "reader.dropout=0"
    recipe = _recipe(name, rehearse, *plain, "reader_training.learning_rate=1e-4", *settings)
    architecture = synthetic.architecture("tiny" if rehearse else "paper")
    architecture.update(
        {"num_hidden_layers": 2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    )
    steps, moved = Steps(recipe, 4, short=rehearse), defaultdict(list)
    with join(recipe) as ranks:
        trainer = steps.trainer(_reader(recipe, architecture), recipe, ranks)
        with closing(trainer.state.engine):
            before = trainer.state.weights()
            steps.ours(trainer, rate=1.0)()
            for key, after in trainer.state.weights().items():
                moved[key.partition(".")[0]].append((after - before[key]).flatten())
    return {module: torch.cat(parts) for module, parts in moved.items()}


def _flops(reader: AMGNReader, lengths: np.ndarray) -> float:
    """Of the encoder's layers on real tokens, in both passes. Padding and the heads count for nothing."""
    config = reader.encoder.config
    per_layer = 72 * config.hidden_size**2 * lengths + 12 * config.hidden_size * lengths**2
    return float(config.num_hidden_layers * per_layer.sum())


@pytest.mark.parametrize(
    ("name", "faster"),
    [
        ("paper", ""),
        ("paper-fast", ""),
        ("paper", "cuda_graphs"),
        ("paper-fast", "compile"),
        ("paper", "compile"),
        ("paper", "cuda_graphs compile"),
    ],
)
def test_step(benchmark: Any, results: Results, rehearse: bool, name: str, faster: str) -> None:
    """The plain loop is always `paper`'s, with its cascade."""
    settings, error = [f"{key}=true" for key in faster.split()], None
    if settings:
        eager, found = _gradients(name, rehearse), _gradients(name, rehearse, *settings)
        errors = {
            module: float((found[module] - eager[module]).norm() / eager[module].norm()) for module in eager
        }
        assert all(error < _TOLERANCE for error in errors.values()), f"the gradients differ: {errors}"
        error = max(errors.values())
    recipe, count = _recipe(name, rehearse, *settings), 1 if rehearse else 8
    architecture, steps = (
        synthetic.architecture("tiny" if rehearse else "paper"),
        Steps(recipe, count, short=rehearse),
    )
    with join(recipe) as ranks:
        reader = _reader(recipe, architecture)
        trainer = steps.trainer(reader, recipe, ranks)
        with closing(trainer.state.engine):
            runs = {
                "ours": steps.ours(trainer),
                "plain": steps.plain(_reader(_recipe("paper", rehearse), architecture)),
            }
            timings = interleave(runs, benchmark, budget=0 if rehearse else 5.0)
    ms, plain_ms = timings["ours"].ms, timings["plain"].ms
    peak = next((flops for card, flops in _PEAKS.items() if card in hardware()), None)
    share = peak and _flops(reader, steps.lengths) / (ms / 1e3) / peak
    row = {"ms": ms / count, "plain_ms": plain_ms / count, "ratio": plain_ms / ms, "share_of_peak": share}
    results.add("step", recipe=name, settings=faster, **row, gradient_error=error)
    if not settings:
        results.at_least(f"the step of {name} against a plain autocast loop", plain_ms / ms, _TARGETS[name])
        if share and name == "paper-fast":
            results.at_least("its share of the GPU's peak", share, 0.35)
