"""A corpus of titles and sentences, written again larger or in another layout."""

import bz2
import gzip
import io
import json
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]

_SHARD = 340  # Records, as in HotpotQA's dump.


def _lines(records: Sequence[Record]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def write_copies(records: Sequence[Record], path: Path, times: int) -> None:
    """Every word becomes `times` as common, and each copy has a new word in its title and its text."""
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.write(_lines(records))
        for copy in range(1, times):
            marked = ((record, f"c{copy}n{n}") for n, record in enumerate(records))
            file.write(
                _lines(
                    [
                        {"title": f"{r['title']} ({mark})", "sentences": [*r["sentences"], mark]}
                        for r, mark in marked
                    ]
                )
            )


def write_beir(records: Sequence[Record], path: Path) -> None:
    """As running text, which must be split into sentences where it is long."""
    rows = (
        {"_id": str(n), "title": r["title"], "text": " ".join(r["sentences"])} for n, r in enumerate(records)
    )
    path.write_bytes(_lines(list(rows)))


def _as_in_the_dump(number: int, record: Record) -> Record:
    text = record["sentences"]
    offsets = [[word.span() for word in re.finditer(r"\w+|\S", sentence)] for sentence in text]
    fields = {"id": str(number), "url": f"wiki?curid={number}", "title": record["title"], "text": text}
    return fields | {"charoffset": offsets, "text_with_links": text, "charoffset_with_links": offsets}


def write_dump(records: Sequence[Record], path: Path) -> None:
    """As HotpotQA packs its Wikipedia: bzip2 shards in a bzip2 archive, with each word's offsets twice."""
    rows = [_as_in_the_dump(*numbered) for numbered in enumerate(records)]
    with tarfile.open(path, "w:bz2") as archive:
        for first in range(0, len(rows), _SHARD):
            shard = bz2.compress(_lines(rows[first : first + _SHARD]))
            member = tarfile.TarInfo(f"AA/wiki_{first // _SHARD:02}.bz2")
            member.size = len(shard)
            archive.addfile(member, io.BytesIO(shard))
