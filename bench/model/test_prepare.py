"""Preparation from a cold cache, at one and ten times the data, and the padding of training batches."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, Run, interleave


def _repeat(source: str, copies: int, target: Path) -> None:
    from amgn.data.files import read

    with target.open("w") as file:
        for copy in range(copies):
            for id, record in read(source, lambda id, record: (id, record)):
                print(json.dumps({**record, "_id": f"{id}-{copy}"}, default=float), file=file)


def _prepare(data: str, cache: str) -> dict[str, float]:
    """All that `small` prepares. The first distractor stands in for the trained selector's choice."""
    from amgn.nn.encoder import load_tokenizer
    from amgn.readers import reader_type
    from amgn.selectors.single import SingleSelector
    from amgn_train.data import choices
    from amgn_train.data.batches import epoch_batches
    from amgn_train.data.prepare import Preparation
    from amgn_train.data.questions import Questions
    from amgn_train.recipe_loading import load_recipe
    from bench.model import synthetic

    recipe = load_recipe("small", [f"cache_dir={cache}"])
    # The rows do not depend on the encoder's size.
    tiny = synthetic.architecture("tiny")
    selector = SingleSelector(recipe.selector, tiny, pretrained=False)
    reader = reader_type("amgn")(recipe.reader, recipe.graph, tiny, pretrained=False)
    for component in (selector, reader):
        component.tokenizer = load_tokenizer(component.config.encoder).backend_tokenizer
    specs = [component.dataset_spec("", component.tokenizer) for component in (selector, reader)]
    start = time.perf_counter()
    questions = Questions(data, None, unique_ids=True)
    preparation, chosen = (
        Preparation(questions, recipe),
        [(e.gold() + e.distractors())[:3] for e in questions],
    )
    pairs = preparation.rows(
        "selector", selector, specs[0], choices.gold_and_distractors(recipe.negatives, 0)
    )
    features = preparation.rows("reader", reader, specs[1], choices.shuffled(chosen, 0))
    row = {"questions": len(questions), "seconds": time.perf_counter() - start}
    for name, lengths, size in (("selector", pairs.lengths(), 32), ("reader", features.lengths(), 32)):
        padded = sum(len(batch) * int(lengths[batch].max()) for batch in epoch_batches(lengths, size, 0, 0))
        row[f"{name}_padding"] = 1 - float(np.sum(lengths)) / padded
    return row


def _measure(data: Path, cache: Path) -> dict[str, float]:
    """In a new process. Memory is the proportional set size of it and its workers, sampled."""
    import psutil

    process = psutil.Popen([sys.executable, "-m", __name__, data, cache], stdout=subprocess.PIPE)
    peak = 0
    while process.poll() is None:
        family = {process.pid, *(child.pid for child in process.children(recursive=True))}
        try:
            peak = max(peak, sum(psutil.Process(pid).memory_full_info().pss for pid in family))
        except psutil.NoSuchProcess:
            continue  # A worker ended between the two calls: sample again.
        time.sleep(0.5)
    assert process.returncode == 0
    return json.loads(process.stdout.read()) | {"peak_mb": peak / 1e6}


def test_preparation(
    benchmark: Any, results: Results, request: pytest.FixtureRequest, tmp_path: Path
) -> None:
    if not request.config.getoption("data"):
        pytest.skip("needs --data, a few thousand labelled questions")

    def both_sizes() -> list[dict[str, float]]:
        rows = []
        for copies in (1, 10):
            _repeat(request.config.getoption("data"), copies, tmp_path / "data.jsonl")
            rows.append(_measure(tmp_path / "data.jsonl", tmp_path / f"cache-{copies}"))
        return rows

    one, ten = benchmark.pedantic(both_sizes)
    for row in (one, ten):
        results.add("prepare", **row, questions_per_second=row["questions"] / row["seconds"])
    results.at_least("preparation, questions per second", one["questions"] / one["seconds"], 100)
    results.at_most("preparation time at ten times the data", ten["seconds"] / one["seconds"], 11)
    results.at_most("preparation memory at ten times the data", ten["peak_mb"] / one["peak_mb"], 1.5)
    results.at_most("padding", max(one["selector_padding"], one["reader_padding"]), 0.1)


def test_tagger(benchmark: Any, results: Results, request: pytest.FixtureRequest) -> None:
    """The paper's tagger, beside transformers' pipeline in float32 at its best batch size."""
    if not request.config.getoption("data"):
        pytest.skip("needs --data, for its sentences")
    from transformers import TokenClassificationPipeline

    from amgn.config import EncoderConfig
    from amgn.data.files import read
    from amgn.data.records import parse_unlabelled
    from amgn.nn.precision import resolve
    from amgn.saving.components import place_tagger
    from amgn.text.hub_tagger import HubTagger
    from amgn.utils.pretrained import load_tokenizer

    name, examples = "dslim/bert-base-NER", read(request.config.getoption("data"), parse_unlabelled, limit=10)
    texts = sorted((s.strip() for e in examples for p in e.paragraphs[:3] for s in p.sentences), key=len)
    theirs = TokenClassificationPipeline(
        model=HubTagger(name).model,
        tokenizer=load_tokenizer(name),
        aggregation_strategy="first",
        device=DEVICE,
    )
    expected = {(i, e["start"], e["end"]) for i, found in enumerate(theirs(texts)) for e in found}
    runs: dict[str, Run] = {}
    agreement = {}
    configs = (EncoderConfig(cpu_precision=allowed) for allowed in ("fp32", "bf16", "int8"))
    for precision, config in {resolve("auto", config, DEVICE): config for config in configs}.items():
        ours, contender = HubTagger(name), f"amgn, {precision}"
        place_tagger(ours, config, DEVICE)
        found = {(i, *span) for i, spans in enumerate(ours.tag(texts)) for span in spans}
        agreement[contender] = 2 * len(found & expected) / (len(found) + len(expected))
        assert agreement[contender] > 0.97
        runs[contender] = partial(ours.tag, texts)
    runs |= {f"pipeline, batch {size}": partial(theirs, texts, batch_size=size) for size in (1, 16)}
    timings, words = interleave(runs, benchmark), sum(len(text.split()) for text in texts)
    for contender, timing in timings.items():
        speed = 1e3 * words / timing.ms
        results.add("tagger", contender=contender, words_per_second=speed, agreement=agreement.get(contender))
    for contender in agreement:
        ratio = timings["pipeline, batch 1"].ms / timings[contender].ms
        results.at_least(f"the tagger ({contender}) against one sentence at a time", ratio, 3)


if __name__ == "__main__":
    print(json.dumps(_prepare(*sys.argv[1:])))
