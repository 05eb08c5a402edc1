"""The commands as users run them, start-up included, with @starter or --model."""

import json
import statistics
from functools import partial
from importlib.resources import files
from itertools import count, islice
from pathlib import Path
from typing import Any

import pytest

from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import interleave
from bench.model.processes import Finished, run_module

_PARAGRAPHS = 10_000
_QUESTION = "At which port does the river of Paris reach the sea?"
_amgn = partial(run_module, "amgn")


def _record(results: Results, command: str, finished: Finished) -> None:
    results.add("commands", command=command, seconds=finished.seconds, peak_mb=finished.peak_mb)


@pytest.fixture
def data(request: pytest.FixtureRequest) -> str:
    return request.config.getoption("data") or pytest.skip(
        "needs --data, about a thousand labelled questions"
    )


@pytest.fixture
def model(request: pytest.FixtureRequest) -> list[object]:
    folder = request.config.getoption("model")
    return ["--model", folder] if folder else []


@pytest.mark.usefixtures("data")
def test_help(benchmark: Any, results: Results) -> None:
    runs = benchmark.pedantic(lambda: [_amgn("--help") for _ in range(7)])
    assert "predict" in runs[0].output
    seconds = statistics.median(run.seconds for run in runs)
    results.add("commands", command="--help", seconds=seconds, peak_mb=None)
    results.at_most("amgn --help, seconds", seconds, 0.5)


def test_predict(benchmark: Any, results: Results, data: str, model: list[object], tmp_path: Path) -> None:
    """On the second half of the questions."""
    from amgn.data.files import read

    records = list(read(data, lambda _, record: record))
    records = records[len(records) // 2 :]
    half, out = tmp_path / "half.json", tmp_path / "predictions.json"
    half.write_text(json.dumps(records, default=float))
    finished = benchmark.pedantic(lambda: _amgn("predict", half, "--out", out, *model))
    scores = json.loads(_amgn("evaluate", out, half, "--json").output)
    _record(results, f"predict, {len(records)} questions, joint F1 {100 * scores['joint_f1']:.1f}", finished)
    results.at_least("amgn predict, questions per second", len(records) / finished.seconds, 2)
    results.at_most("amgn predict, MB", finished.peak_mb, 3000)


def test_ask(benchmark: Any, results: Results, data: str, model: list[object], tmp_path: Path) -> None:
    from amgn.data.files import read
    from amgn.data.records import parse_unlabelled
    from bench.quality import pooled

    examples = list(read(data, parse_unlabelled))
    paragraphs = pooled.pool(examples)
    # Too few are made up with copies, retitled so that they are not merged.
    copies = ((f"{title} {copy or ''}", text) for copy in count() for title, text in paragraphs)
    pooled.write_markdown(list(islice(copies, _PARAGRAPHS)), tmp_path)
    finished = benchmark.pedantic(lambda: _amgn("ask", examples[-1].question, tmp_path, "--json", *model))
    assert json.loads(finished.output)["evidence"]
    _record(results, f"ask, {_PARAGRAPHS:,} paragraphs", finished)
    results.at_most("amgn ask, seconds", finished.seconds, 30)


# Last, because a child's peak memory counts this process's, which here loads a model.
@pytest.mark.usefixtures("data")
def test_one_question(benchmark: Any, results: Results, model: list[object]) -> None:
    """Over the bundled notes: as a command, where start-up is nearly all, and through a loaded pipeline."""
    from amgn import Pipeline

    notes = Path(str(files("amgn") / "sample/notes"))
    runs = benchmark.pedantic(lambda: [_amgn("ask", _QUESTION, notes, "--json", *model) for _ in range(3)])
    pipeline = Pipeline.from_pretrained(str(model[-1]) if model else None)
    assert json.loads(runs[0].output)["answer"] == pipeline.ask(_QUESTION, notes).answer
    _record(results, "ask, the bundled notes", sorted(runs, key=lambda run: run.seconds)[1])
    timing = interleave({"ask": lambda: pipeline.ask(_QUESTION, notes)})["ask"]
    results.add(
        "commands", command="the same through a loaded Pipeline", seconds=timing.ms / 1e3, peak_mb=None
    )
