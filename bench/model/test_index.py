"""Making, opening and searching a saved index, of --corpus and of ten times that, and killing its writer."""

import json
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import pytest

from amgn.data.files import file_values, read
from amgn.data.records import parse_question_alone
from amgn_kernels.bench.results import Results
from bench.model import corpora, kills
from bench.model.processes import STATUS

pytestmark = pytest.mark.skipif(not STATUS.exists(), reason="reads its memory from /proc")

_QUESTIONS = 200
_OTHER_LAYOUTS = 30_000  # Records, since packing them twice with bzip2 is slow.


@pytest.fixture(scope="module")
def records(request: pytest.FixtureRequest, rehearse: bool) -> list[corpora.Record]:
    path = request.config.getoption("corpus") or pytest.skip("needs --corpus, with titles and sentences")
    return list(islice(file_values(path), 200 if rehearse else None))


@pytest.fixture(scope="module")
def questions(request: pytest.FixtureRequest) -> list[str]:
    data = request.config.getoption("data") or pytest.skip("needs --data, questions about the corpus")
    return [example.question for example in read(data, parse_question_alone)][-_QUESTIONS:]


def _step(*arguments: object, stdin: str = "") -> dict[str, float]:
    command = [sys.executable, "-m", "bench.model.index_steps", *map(str, arguments)]
    return json.loads(
        subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def _index(results: Results, layout: str, corpus: Path, count: int) -> tuple[Path, float]:
    """The index, and the seconds that it took with start-up."""
    out, started = corpus.with_name(f"{corpus.name}.index"), time.perf_counter()
    peak = _step("index", corpus, out)["peak_mb"]
    seconds, size = time.perf_counter() - started, sum(path.stat().st_size for path in out.iterdir())
    rate = round(count / seconds)
    results.add(
        "indexing",
        layout=layout,
        paragraphs=count,
        seconds=seconds,
        per_second=rate,
        peak_mb=peak,
        index_mb=size / 1e6,
    )
    results.at_least(f"indexing {count:,} as {layout}, paragraphs per second", rate, 5_000)
    results.at_most(f"indexing {count:,} as {layout}, MB", peak, 2_000)
    return out, seconds


def test_ten_times_the_corpus(
    results: Results, records: list[corpora.Record], questions: list[str], tmp_path: Path
) -> None:
    taken = []
    for times in (1, 10):
        corpus, count = tmp_path / f"{times}.jsonl.gz", times * len(records)
        corpora.write_copies(records, corpus, times)
        index, seconds = _index(results, "sentences, gzip", corpus, count)
        taken.append(seconds)
        found = _step("search", index, stdin=json.dumps(questions))
        results.add("searching", paragraphs=count, **found)
        results.at_most(f"opening {count:,}, ms", found["open_ms"], 1_000)
        results.at_most(f"retrieval among {count:,}, ms at the 95th percentile", found["2_hops_p95_ms"], 100)
        results.at_most(f"searching {count:,}, MB", found["search_peak_mb"], 2_000)
    results.at_most("indexing: time at ten times the size", taken[1] / taken[0], 13)


def test_other_layouts(results: Results, records: list[corpora.Record], tmp_path: Path) -> None:
    some = records[:_OTHER_LAYOUTS]
    corpora.write_beir(records, tmp_path / "beir.jsonl")
    _index(results, "BEIR", tmp_path / "beir.jsonl", len(records))
    corpora.write_dump(some, tmp_path / "dump.tar.bz2")
    _index(results, "HotpotQA's dump", tmp_path / "dump.tar.bz2", len(some))


def test_kills(results: Results, rehearse: bool, tmp_path: Path) -> None:
    found = kills.outcomes(tmp_path, passages=1_000, kills=2 if rehearse else 100)
    results.add("kills", kills=found.total(), previous_index=found["previous"], new_index=found["new"])
