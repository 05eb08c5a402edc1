"""One step of the index's benchmark, in a process that has imported nothing else. It prints JSON.

python -m bench.model.index_steps index CORPUS INDEX | search INDEX < QUESTIONS
"""

import contextlib
import json
import statistics
import sys
import time
from pathlib import Path

from amgn.commands.index import index_documents
from amgn.retrieval import Collection
from bench.model.processes import status_bytes


def index(corpus: str, out: str) -> dict[str, float]:
    with contextlib.redirect_stdout(sys.stderr):
        index_documents([Path(corpus)], Path(out))
    return {"peak_mb": status_bytes("VmHWM") / 1e6}


def search(folder: str) -> dict[str, float]:
    questions, started = json.load(sys.stdin), time.perf_counter()
    collection = Collection.open(folder)
    figures = {"open_ms": 1000 * (time.perf_counter() - started)}
    collection.example(questions[0])  # The first may load the sentence splitter.
    for hops in (2, 4):
        times = []
        for question in questions:
            started = time.perf_counter()
            assert collection.example(question, hops=hops).paragraphs
            times.append(1000 * (time.perf_counter() - started))
        figures[f"{hops}_hops_ms"] = statistics.median(times)
        figures[f"{hops}_hops_p95_ms"] = statistics.quantiles(times, n=20)[-1]
    return figures | {"search_peak_mb": status_bytes("VmHWM") / 1e6}


if __name__ == "__main__":
    step, *paths = sys.argv[1:]
    print(json.dumps(index(*paths) if step == "index" else search(*paths)))
