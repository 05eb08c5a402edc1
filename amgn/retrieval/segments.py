"""What tantivy keeps in an index's folder, which its Python interface does not tell."""

import json
import re
import struct
import zlib
from pathlib import Path

COMMIT = "meta.json"  # The list of the committed segments.
MANAGED = ".managed.json"

_SEGMENT = r"[0-9a-f]{32}(?:\.(?:fast|fieldnorm|idx|pos|store|store\.temp|term)|\.\d+\.del)"
_ITS_OWN = re.compile(rf"{_SEGMENT}|\.tantivy-(?:meta|writer)\.lock|{re.escape(COMMIT)}|{re.escape(MANAGED)}")
_TAIL = struct.Struct("<II")  # The length of a file's footer, and a constant.
_AT_ONCE = 2**20


def own_files(folder: Path) -> list[Path]:
    """tantivy's files, with the list of segments first."""
    found = (path for path in folder.iterdir() if _ITS_OWN.fullmatch(path.name))
    return sorted(found, key=lambda path: path.name != COMMIT)


def _segments(folder: Path) -> list[dict]:
    return json.loads((folder / COMMIT).read_bytes())["segments"]


def with_removed_text(folder: Path) -> dict[int, int]:
    """The segments that still hold what was removed, by their numbers, each with its count of documents."""
    return {number: found["max_doc"] for number, found in enumerate(_segments(folder)) if found["deletes"]}


def verify(folder: Path) -> None:
    """Raise ValueError unless every committed file matches the checksum in its footer."""
    committed = {segment["segment_id"].replace("-", "") for segment in _segments(folder)}
    # A killed writer may have left half of a list of deletions.
    for path in (p for p in own_files(folder) if p.stem in committed):
        with path.open("rb") as file:
            size = path.stat().st_size - _TAIL.size
            file.seek(max(size, 0))
            size -= (length := _TAIL.unpack(file.read().ljust(_TAIL.size, b"\xff"))[0])
            file.seek(0)
            crc = 0
            for start in range(0, size, _AT_ONCE):
                crc = zlib.crc32(file.read(min(_AT_ONCE, size - start)), crc)
            if size < 0 or json.loads(file.read(length))["crc"] != crc:
                raise ValueError(f"{path.name} does not match its checksum")
