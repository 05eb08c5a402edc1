"""A whole training step and a whole prediction, by stage. The graph is a small part of either."""

import copy
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from amgn.features.batch import Batch, collate
from amgn.readers.amgn.config import AMGNConfig
from amgn.readers.amgn.model import AMGNReader
from amgn.readers.amgn.updates import Updates
from amgn_kernels import GroupUpdate
from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, Run, interleave, peak_megabytes
from amgn_train.engines.base import DTYPES
from amgn_train.loop import Stage, Trainer
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe, load_recipe
from bench.model import synthetic

_TOKENS = 384  # HotpotQA's three paragraphs average a little under this.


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


def _stages(
    reader: AMGNReader, forward: Run, around: Callable[[Run], Any], *, backward: bool
) -> dict[str, Run]:
    """Each stage run alone, on the inputs that it gets in `forward`."""
    stages: dict[str, list[nn.Module]] = {
        "encoder": [reader.encoder],
        "bi-attention and pooling": [reader.bi_attention, reader.pooling],
        "reasoning": [reader.reasoning],
        "of which graph updates": [m for m in reader.modules() if isinstance(m, Updates)],
        "support head and cascade": [reader.support_head, reader.cascade],
    }
    calls: dict[nn.Module, list[Any]] = {module: [] for modules in stages.values() for module in modules}

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(backward and tensor.is_floating_point())

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls[module].append(tree_map_only(Tensor, leaf, (args, kwargs)))

    hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in calls]
    around(forward)
    for hook in hooks:
        hook.remove()

    def alone(modules: list[nn.Module]) -> Run:
        def run() -> None:
            outputs = around(
                lambda: [module(*args, **kwargs) for module in modules for args, kwargs in calls[module]]
            )
            if backward:
                tensors = [t for t in tree_leaves(outputs) if isinstance(t, Tensor) and t.requires_grad]
                torch.autograd.backward(tensors, [torch.ones_like(tensor) for tensor in tensors])
                reader.zero_grad()

        return run

    return {name: alone(modules) for name, modules in stages.items()}


def _record(results: Results, benchmark: Any, runs: dict[str, Run], **columns: Any) -> None:
    timings = interleave(runs, benchmark, budget=10.0)
    for stage, timing in timings.items():
        peak = peak_megabytes(runs[stage]) if stage.startswith("whole") else None
        results.add(
            "model",
            **columns,
            stage=stage,
            **timing._asdict(),
            share=timing.ms / timings["whole"].ms,
            peak_mb=peak,
        )


def test_training_step(benchmark: Any, results: Results, rehearse: bool) -> None:
    name = _recipe_name(rehearse)
    size = 32 if name == "paper" else 4
    recipe = load_recipe(name, [f"micro_batch_size={size}", f"reader_training.batch_size={size}"])
    batch = collate(synthetic.features(size, 64 if rehearse else _TOKENS), recipe.graph, DEVICE)
    reader = _untrained(recipe, name)
    twin = _on_the_reference(reader)
    error = _parity(reader, twin, batch)

    def step(model: AMGNReader) -> Run:
        stage = Stage("reader", model, recipe.reader_training, np.zeros(size), lambda _: batch)
        trainer = Trainer(stage, recipe, Ranks(DEVICE))
        return lambda: trainer.step(0, range(size), rate=0.0)

    runs = {"whole": step(reader), "whole, with the reference op": step(twin)}
    autocast = torch.autocast(DEVICE.type, DTYPES[recipe.precision], enabled=recipe.precision != "fp32")
    runs |= _stages(reader, lambda: reader(batch), autocast(lambda run: run()), backward=True)
    _record(
        results,
        benchmark,
        runs,
        work="training step",
        recipe=name,
        questions=size,
        dtype=recipe.precision,
        error=error,
    )


def test_prediction(benchmark: Any, results: Results, rehearse: bool, request: pytest.FixtureRequest) -> None:
    pytest.importorskip("spacy")
    pytest.importorskip("ijson")
    from amgn.data.files import read
    from amgn.data.records import parse_unlabelled
    from amgn.features.featurize import Featurizer
    from amgn.features.tokens import PairEncoder
    from amgn.nn.encoder import load_tokenizer
    from amgn.nn.scratch import scratch_tokenizer
    from amgn.pipeline import Pipeline
    from amgn.saving.locate import locate
    from amgn.selectors.single import SingleSelector

    data = request.config.getoption("data") or str(files("amgn") / "sample/train.json")
    examples = list(read(data, parse_unlabelled, limit=8))
    if folder := request.config.getoption("model"):
        name, pipeline = "trained", Pipeline.from_pretrained(folder, DEVICE)
        tokenizer = load_tokenizer(locate(folder) / "reader").backend_tokenizer
    else:
        name = _recipe_name(rehearse)
        recipe = load_recipe(name, ["graph.mentions=rules"])
        tokenizer = scratch_tokenizer(p.layout()[0] for e in examples for p in e.paragraphs).backend_tokenizer
        untrained = _untrained(recipe, name).eval()
        pipeline = Pipeline(
            recipe,
            SingleSelector(recipe.selector, synthetic.architecture(name), pretrained=False).to(DEVICE).eval(),
            PairEncoder(tokenizer, recipe.selector.max_length),
            untrained,
            untrained.answerer(tokenizer),
            DEVICE,
        )
    selections, reader = pipeline.select(examples), pipeline.reader
    assert isinstance(reader, AMGNReader), "this profile is of AMGN's stages"
    featurize = Featurizer(tokenizer, reader.config.max_length, reader.graph)
    chosen = [selection.paragraphs for selection in selections]
    rows = list(map(featurize, examples, chosen))
    batch = collate(rows, reader.graph, DEVICE)
    error = _parity(reader, _on_the_reference(reader), batch)
    with torch.no_grad():
        outputs, traces = zip(*reader.read(rows), strict=True)
    runs: dict[str, Run] = {
        "whole": lambda: list(pipeline.predict(examples)),
        "selector": lambda: pipeline.select(examples),
        "tokens, mentions and graph": lambda: list(map(featurize, examples, chosen)),
        **_stages(reader, lambda: reader(batch), torch.no_grad()(lambda run: run()), backward=False),
        "decoding": lambda: list(map(reader.interpret, examples, selections, rows, outputs, traces)),
    }
    _record(
        results,
        benchmark,
        runs,
        work="prediction",
        recipe=name,
        questions=len(examples),
        dtype=" and ".join(dict.fromkeys(pipeline.precisions)),
        error=error,
    )
