"""Killing `amgn index` while it replaces one index with another."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from amgn.commands.index import index_documents
from amgn.retrieval import Collection

_BEYOND = 1.25  # Runs vary in length, and the kills must reach past the commit.


def _write(path: Path, word: str, passages: int) -> set[str]:
    texts = {f"The {word} pump {n}." for n in range(passages)}
    path.write_text("".join(json.dumps({"title": text, "sentences": [text]}) + "\n" for text in texts))
    return texts


def _run(documents: Path, out: Path, seconds: float | None) -> float:
    """Kill it so long after it starts to write, or else let it finish. Returns how long it wrote."""
    command = [sys.executable, "-m", "amgn", "index", str(documents), "--out", str(out)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr and b"indexing" in process.stderr.readline()
        started = time.perf_counter()
        if seconds is not None:
            time.sleep(seconds)
            process.kill()
        elif process.wait():
            raise RuntimeError(process.stderr.read().decode())
    return time.perf_counter() - started


def outcomes(folder: Path, passages: int, kills: int) -> Counter[str]:
    """What is there after kills that are spread evenly over a run: the "previous" index or the "new" one.

    It raises if anything else is, or if the next run does not finish the new index.
    """
    documents, previous, out = folder / "documents", folder / "previous", folder / "index"
    documents.mkdir()
    kept = _write(documents / "kept.jsonl", "kept", 10)
    states = {"previous": kept | _write(documents / "changed.jsonl", "old", passages)}
    index_documents([documents], previous)
    states["new"] = kept | _write(documents / "changed.jsonl", "fresh", passages)

    def state() -> str:
        warned: list[str] = []
        collection = Collection.open(out, warned.append)
        texts = {passage.text for passage in collection}
        (name,) = (
            name for name, wanted in states.items() if texts == wanted and len(collection) == len(wanted)
        )
        assert bool(warned) == (name == "previous") and collection.search("pump 7", 1)[0].title.endswith(
            " 7."
        )
        return name

    seconds, found = _run(documents, Path(shutil.copytree(previous, out)), None), Counter[str]()
    for kill in range(kills):
        shutil.rmtree(out)
        _run(documents, Path(shutil.copytree(previous, out)), _BEYOND * seconds * kill / kills)
        found[state()] += 1
        index_documents([documents], out)
        assert state() == "new"
    return found
