"""Reading and searching documents that are hard on a parser, at one size and at ten times that.

Each runs in a process of its own, under a cap on memory and on time.
"""

import multiprocessing
import resource
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from amgn.retrieval import Collection
from amgn_kernels.bench.results import Results
from bench.model.processes import STATUS, status_bytes

MEMORY_CAP = 2**30  # Of address space, beyond the libraries'.
SECONDS_CAP = 120

pytestmark = pytest.mark.skipif(not STATUS.exists(), reason="reads its memory from /proc")

_PROSE = "The pump in hall {0} was serviced in May. Its valve, which leaked, was replaced by Ana Ruiz. "


def _lines(form: str, size: int) -> str:
    return "".join(map(form.format, range(size // len(form.format(size // 100)))))


def _table(columns: int, name: str, row: str, size: int) -> str:
    return f"|{name}" * columns + "|\n" + "|-" * columns + "|\n" + _lines(row, size)


# The suffix, the smaller size in bytes, and the text of about a size.
CASES: dict[str, tuple[str, int, Callable[[int], str]]] = {
    "list": (".md", 4_000_000, lambda size: _lines("- The pump in hall {}\n", size)),
    "table": (".md", 350_000, lambda size: _table(3, "Name", "|Pump {0}|{0}|Leeds|\n", size)),
    "table, wide header": (".md", 35_000, lambda size: _table(size // 8, "a", "{}\n", size // 2)),
    "table, long names": (".md", 35_000, lambda size: _table(1, "name " * (size // 10), "|{}|\n", size // 2)),
    "asterisks": (".md", 12_000, lambda size: "A " + "*" * size),
    "mixed punctuation": (".txt", 120_000, lambda size: _lines("(*{}!?.\"'*) ", size)),
    "prose in one line": (".txt", 1_000_000, lambda size: _lines(_PROSE, size)),
    "HTML": (".html", 1_000_000, lambda size: _lines(f"<h2>Hall {{0}}</h2>\n<p>{_PROSE}</p>\n", size)),
    "CSV": (".csv", 1_000_000, lambda size: "item,price,town\n" + _lines("Pump {0},{0},Leeds\n", size)),
}


def _ask(path: Path) -> tuple[float, float]:
    """Seconds of processor time, and the MB by which the peak memory rose."""
    resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + MEMORY_CAP,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_CAP,) * 2)
    before, started = status_bytes("VmRSS"), time.process_time()
    collection = Collection.read(path)
    collection.example("Which pump is in hall 7?")
    seconds = time.process_time() - started
    assert deque(collection, maxlen=1)[0].text.endswith("The end.")
    return seconds, (status_bytes("VmHWM") - before) / 1e6


@pytest.fixture(scope="module", autouse=True)
def _imports(tmp_path_factory: pytest.TempPathFactory) -> None:
    path = tmp_path_factory.mktemp("documents") / "first.md"
    path.write_text("".join(f"Pump {n}.\n\n" for n in range(60)))
    Collection.read(path).example("Which pump?")


@pytest.mark.parametrize("case", CASES)
def test_documents(results: Results, rehearse: bool, case: str, tmp_path: Path) -> None:
    suffix, smaller, make = CASES[case]
    path, figures = tmp_path / f"document{suffix}", []
    for size in (1_000, 10_000) if rehearse else (smaller, 10 * smaller):
        path.write_text(f"{make(size)}\n\nThe end.\n")
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            seconds, memory = pool.submit(_ask, path).result()
        results.add("documents", case=case, bytes=path.stat().st_size, seconds=seconds, peak_mb=memory)
        # Less than this is mostly noise.
        figures.append((max(seconds, 0.1), max(memory, 20)))
    for what, small, large in zip(("time", "memory"), *figures, strict=True):
        results.at_most(f"{case}: {what} at ten times the size", large / small, 13)
