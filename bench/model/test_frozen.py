"""Training above a frozen encoder, as the recipe `study` does: its step on one core, and its growth."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels import GroupUpdate
from amgn_kernels.bench.baselines import HOP_BASELINES
from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, Run, interleave
from bench.model.processes import run_module

_QUESTIONS = 64


@pytest.fixture
def data(request: pytest.FixtureRequest) -> str:
    return request.config.getoption("data") or pytest.skip("needs --data, 1,000 labelled questions")


@pytest.fixture
def _one_core() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def _stage(data: str, cache: Path, *settings: str) -> tuple[Any, Any]:
    """A recipe and its reader's stage. The first distractor stands in for the selector's choice."""
    from amgn.nn import encoder
    from amgn.readers.amgn.model import AMGNReader
    from amgn.saving.components import for_prediction
    from amgn_train.data.choices import shuffled
    from amgn_train.data.prepare import Preparation
    from amgn_train.data.questions import Questions
    from amgn_train.data.states import States
    from amgn_train.ranks import Ranks
    from amgn_train.recipe_loading import load_recipe
    from amgn_train.trainer import Stage

    recipe: Any = load_recipe("study", [f"cache_dir={cache}", *settings])
    reader = AMGNReader(
        recipe.reader, recipe.graph, encoder.load_architecture(recipe.reader), pretrained=True
    )
    tokenizer = reader.tokenizer = encoder.load_tokenizer(recipe.reader.encoder).backend_tokenizer
    questions = Questions(data, _QUESTIONS, unique_ids=False)
    spec, preparation = reader.dataset_spec("", tokenizer), Preparation(questions, recipe)
    rows = preparation.rows(
        "reader", reader, spec, shuffled([(e.gold() + e.distractors())[:3] for e in questions], 0)
    )
    if recipe.frozen:
        for_prediction(encoding := copy.deepcopy(reader), DEVICE)
        reader.stored_states = States(encoding, preparation.cache).store(rows, Ranks(DEVICE))
    cpu = torch.device("cpu")
    return recipe, Stage(
        "reader", reader, recipe.reader_training, rows.lengths(), lambda at: spec.collate(rows.take(at), cpu)
    )


def _steps(recipe: Any, stage: Any) -> Run:
    """An epoch, which reads its rows and states from the cache as training does."""
    from amgn_train.data.batches import epoch_batches
    from amgn_train.ranks import Ranks
    from amgn_train.trainer import Trainer

    trainer = Trainer(stage, recipe, Ranks(DEVICE))
    batches = epoch_batches(stage.lengths, stage.schedule.batch_size, seed=0, epoch=0)

    def run() -> list[float]:
        for number, batch in enumerate(batches):
            trainer.step(number, trainer.load(batch), rate=0.0)
        return [value for step in trainer.read_steps() for value in (step.loss, step.gradient_norm)]

    return run


def _on_edge_lists(updates: Any, lists: dict[bytes, Any], nodes: Tensor, edges: Tensor) -> Tensor:
    """The sparse baseline at its best: each batch's edge lists are made once, and kept."""
    key = edges.cpu().numpy().tobytes()
    if key not in lists:
        lists[key] = HOP_BASELINES["sparse"](edges[0], [u.relations for u in updates.values()], F.linear)
    return lists[key](nodes, *(w for u in updates.values() for w in (u.score_weight, u.proj_weight)))


@pytest.mark.usefixtures("_one_core")
@pytest.mark.parametrize("width", [96, 300])
def test_step(benchmark: Any, results: Results, data: str, tmp_path: Path, width: int) -> None:
    recipe, stage = _stage(data, tmp_path, f"reader.node_dim={width}")
    reference, sparse = (replace(stage, model=copy.deepcopy(stage.model)) for _ in range(2))
    for module in reference.model.modules():
        if isinstance(module, GroupUpdate):
            module.backend = "reference"
    lists: dict[bytes, Any] = {}
    for hop in sparse.model.reasoning.hops:
        hop.updates.forward = partial(_on_edge_lists, hop.updates, lists)
    runs = {
        "fused": _steps(recipe, stage),
        "reference": _steps(recipe, reference),
        "sparse": _steps(recipe, sparse),
    }
    for run in runs.values():
        assert run() == pytest.approx(runs["reference"](), rel=0.02)  # The losses and the gradients' norms.
    if width == 96:
        runs["adapters"] = _steps(*_stage(data, tmp_path, "reader.frozen=false", "reader.adapter_rank=16"))
    timings, steps = interleave(runs, benchmark, budget=12.0), _QUESTIONS / stage.schedule.batch_size
    for name, (ms, spread) in timings.items():
        pace = {"ms": ms / steps, "questions_per_second": 1e3 * _QUESTIONS / ms}
        results.add(
            "frozen", D=width, contender=name, **pace, against_fused=ms / timings["fused"].ms, spread=spread
        )
    if "adapters" in timings:
        results.at_least(
            "a frozen encoder against adapters", timings["adapters"].ms / timings["fused"].ms, 15
        )


def test_growth(benchmark: Any, results: Results, data: str, tmp_path: Path) -> None:
    """The whole command, from an empty cache."""

    def train(count: int) -> Any:
        options = "--recipe", "study", "--train", data, "--limit", count, "--out", tmp_path / f"{count}"
        finished = run_module("amgn_train", *options, "--set", f"cache_dir={tmp_path}/cache-{count}")
        results.add("frozen_growth", questions=count, seconds=finished.seconds, peak_mb=finished.peak_mb)
        return finished

    one, ten = benchmark.pedantic(lambda: (train(100), train(1_000)))
    results.at_most("a frozen run's time at ten times the questions", ten.seconds / one.seconds, 11)
    results.at_most("its memory", ten.peak_mb / one.peak_mb, 1.5)
