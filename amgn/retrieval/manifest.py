"""The record of which files an index was made from, and of how they were then."""

import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from amgn.retrieval.documents.files import display_name

FORMAT_VERSION = 2


@dataclass(frozen=True)
class IndexedFile:
    path: str
    source: int  # The number that its passages have in the index.
    stamp: list[int]
    checksum: str
    places: list[str]  # They are in its titles, and depend on the other files.
    passages: int
    cause: str | None = None  # Why it could not be read.
    scans: list[int] = field(default_factory=list)  # Its pages that hold only an image.
    version: int = 1  # The format whose readers made its passages.


def stamp(path: Path) -> list[int]:
    """Its size and its date, then the time of its last change, which no program can set back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass(frozen=True)
class Manifest:
    sources: list[str] = field(default_factory=list)  # The files and folders that were named.
    files: list[IndexedFile] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    edition: str = field(default_factory=lambda: uuid.uuid4().hex)  # It is new whenever the passages are.
    version: int = FORMAT_VERSION  # The format of the terms.

    def names(self) -> dict[int, str]:
        return {file.source: display_name(Path(file.path)) for file in self.files}

    def to_json(self, folder: Path) -> dict[str, Any]:
        """Relative paths are saved as seen from the index's `folder`, so that the two can move together."""
        home = os.path.realpath(folder)
        return _with_paths(asdict(self), lambda path: os.path.relpath(path, home))

    @classmethod
    def from_json(cls, saved: Any, folder: Path) -> Self:
        home = os.path.realpath(folder)
        fields = _with_paths(saved, lambda path: os.path.relpath(os.path.join(home, path)))
        fields["files"] = [IndexedFile(**file) for file in fields["files"]]
        return cls(**{"version": 1, **fields})


def _with_paths(fields: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def moved(path: str) -> str:
        return path if os.path.isabs(path) else change(path)

    return {
        **fields,
        "sources": list(map(moved, fields["sources"])),
        "files": [file | {"path": moved(file["path"])} for file in fields["files"]],
        "left_out": {moved(path): cause for path, cause in fields["left_out"].items()},
    }
