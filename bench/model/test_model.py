"""A whole training step and a whole prediction, by stage. The graph is a small part of either."""

import copy
from functools import partial
from importlib.resources import files
from typing import Any

import pytest
import torch

from amgn.features.batch import Batch, collate
from amgn.readers.amgn.config import AMGNConfig
from amgn.readers.amgn.model import AMGNReader
from amgn_kernels import GroupUpdate
from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, Run, Timing, interleave, peak_megabytes
from amgn_train.hardware import for_device
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe
from amgn_train.recipe_loading import load_recipe
from bench.model import synthetic
from bench.model.steps import Steps
from bench.model.timeline import split_by_stage, split_prediction

_PLAIN = "whole, in a plain autocast loop"


def _recipe_name(rehearse: bool) -> str:
    return "tiny" if rehearse else "paper" if DEVICE.type == "cuda" else "small"


def _untrained(recipe: Recipe, name: str) -> AMGNReader:
    assert isinstance(recipe.reader, AMGNConfig)
    return AMGNReader(recipe.reader, recipe.graph, synthetic.architecture(name), pretrained=False).to(DEVICE)


def _on_the_reference(reader: AMGNReader) -> AMGNReader:
    twin = copy.deepcopy(reader)
    for module in twin.modules():
        if isinstance(module, GroupUpdate):
            module.backend = "reference"
    return twin


@torch.no_grad()
def _parity(reader: AMGNReader, twin: AMGNReader, batch: Batch) -> float:
    ours, theirs = reader.eval()(batch), twin.eval()(batch)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    return max(float((a - b).abs().max()) for a, b in zip(ours, theirs, strict=True))


def _record(
    results: Results,
    runs: dict[str, Run],
    timings: dict[str, Timing],
    stages: dict[str, float],
    steps: int = 1,
    **columns: Any,
) -> None:
    """A row for each whole run, and one for each stage with its share of the first."""
    whole = timings["whole"].ms
    add = partial(results.add, "model", **columns)
    for name, (ms, spread) in timings.items():
        add(stage=name, ms=ms / steps, spread=spread, share=ms / whole, peak_mb=peak_megabytes(runs[name]))
    for stage, taken in stages.items():
        share = taken / sum(stages.values())
        add(stage=stage, ms=share * whole / steps, share=share)


def test_training_step(benchmark: Any, results: Results, rehearse: bool) -> None:
    """Both loops take the same batches, grouped by length and already built."""
    name = _recipe_name(rehearse)
    size, count = (32, 8) if name == "paper" else (4, 2)
    recipe = for_device(load_recipe(name, [f"reader_training.batch_size={size}"]), DEVICE)
    steps, reader = Steps(recipe, count, short=rehearse), _untrained(recipe, name)
    plain = copy.deepcopy(reader)
    trainer = steps.trainer(reader, recipe, Ranks(DEVICE))
    # Checked as the trainer has set it up, against the plain model on the reference op.
    error = _parity(reader, _on_the_reference(plain), collate(steps.rows[:size], recipe.graph, DEVICE))
    reader.train()
    runs = {"whole": steps.ours(trainer), _PLAIN: steps.plain(plain)}
    timings = interleave(runs, benchmark, budget=0 if rehearse else 10.0)
    stages = split_by_stage(reader, runs["whole"])
    columns = {"work": "training step", "recipe": name, "questions": size, "dtype": recipe.precision}
    _record(results, runs, timings, stages, steps=count, **columns, error=error)
    if name == "paper":
        outside = 1 - stages["encoder"] / sum(stages.values())
        results.at_most("share of a training step outside the encoder", outside, 0.15)


def test_prediction(benchmark: Any, results: Results, rehearse: bool, request: pytest.FixtureRequest) -> None:
    pytest.importorskip("spacy")
    from amgn.data.files import read
    from amgn.data.records import parse_unlabelled
    from amgn.features.featurize import Featurizer
    from amgn.nn.scratch import scratch_tokenizer
    from amgn.pipeline import Pipeline
    from amgn.saving.checkpoint import load_tokenizer
    from amgn.saving.locate import locate
    from amgn.selectors.single import SingleSelector

    data = request.config.getoption("data") or str(files("amgn") / "sample/train.json")
    examples = list(read(data, parse_unlabelled, limit=8))
    if folder := request.config.getoption("model"):
        name, pipeline = "trained", Pipeline.from_pretrained(folder, DEVICE)
        tokenizer = load_tokenizer(locate(folder) / "reader", pipeline.config.reader).backend_tokenizer
    else:
        name = _recipe_name(rehearse)
        recipe = load_recipe(name, ["graph.mentions=rules"])
        tokenizer = scratch_tokenizer(p.layout()[0] for e in examples for p in e.paragraphs).backend_tokenizer
        untrained = _untrained(recipe, name).eval()
        selector = SingleSelector(recipe.selector, synthetic.architecture(name), pretrained=False)
        selector.tokenizer = tokenizer
        pipeline = Pipeline(
            recipe, selector.to(DEVICE).eval(), untrained, untrained.answerer(tokenizer), DEVICE
        )
    selections, reader = pipeline.select(examples), pipeline.reader
    assert isinstance(reader, AMGNReader), "this profile is of AMGN's stages"
    featurize = Featurizer(tokenizer, reader.config.max_length, reader.graph)
    chosen = [selection.paragraphs for selection in selections]
    rows = list(map(featurize, examples, chosen))
    batch = collate(rows, reader.graph, DEVICE)
    error = _parity(reader, _on_the_reference(reader), batch)
    runs: dict[str, Run] = {"whole": lambda: list(pipeline.predict(examples))}
    timings = interleave(runs, benchmark, budget=0 if rehearse else 10.0)
    stages = split_prediction(pipeline.selector, reader, runs["whole"])
    dtype = " and ".join(dict.fromkeys(pipeline.precisions))
    columns = {"work": "prediction", "recipe": name, "questions": len(examples), "dtype": dtype}
    _record(results, runs, timings, stages, steps=1, **columns, error=error)
