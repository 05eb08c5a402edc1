"""Killing `amgn index` while it replaces one index with another."""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from amgn.commands.index import index_documents
from amgn.retrieval import Collection, segments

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
    """What is there after each of a run of kills: the "previous" index or the "new" one.

    The documents change before each, and no run is left to finish in between. It raises if anything else is
    there, or if a last run does not finish the index and leave it clean.
    """
    documents, out = folder / "documents", folder / "index"
    documents.mkdir()
    kept = _write(documents / "kept.jsonl", "kept", 10)
    for number in range(6):  # With so many segments, commits start merges.
        kept |= _write(documents / f"kept{number}.jsonl", f"kept{number}", 10)
        index_documents([documents], out)

    def held() -> set[str]:
        collection = Collection.open(out, lambda _: None)
        texts = {passage.text for passage in collection}
        assert len(texts) == len(collection) and collection.search("pump 7", 1)[0].title.endswith(" 7.")
        return texts

    _write(documents / "changed.jsonl", "first", passages)
    _run(documents, out, None)
    states = {"previous": kept | _write(documents / "changed.jsonl", "second", passages)}
    seconds, found, moments = _run(documents, out, None), Counter[str](), list(range(kills))
    random.Random(0).shuffle(moments)
    for kill in moments:
        states["new"] = kept | _write(documents / "changed.jsonl", f"fresh{kill}", passages)
        _run(documents, out, _BEYOND * seconds * kill / kills)
        (name,) = (name for name, wanted in states.items() if held() == wanted)
        found[name] += 1
        states["previous"] = states[name]
    index_documents([documents], out)
    assert held() == states["new"] and not segments.with_removed_text(out)
    return found
