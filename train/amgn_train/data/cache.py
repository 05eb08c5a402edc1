"""Arrow tables on disk, each named by a hash of everything that decides its content."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
from filelock import FileLock

from amgn.errors import printable
from amgn.utils.atomic import atomic_path, partials_of, write_text
from amgn.utils.checksums import checksum_file

Rows = list[dict[str, Any]]


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Path | None) -> None:
        default = Path(os.environ.get("AMGN_CACHE") or "~/.cache/amgn")
        self.folder = Path(os.path.expanduser(folder or default))
        self.folder.mkdir(parents=True, exist_ok=True)

    def within(self, name: str) -> "Cache":
        return Cache(self.folder / name)

    def tables(self) -> Iterator[pyarrow.Table]:
        """All that are whole."""
        found = (self.find(path.stem) for path in sorted(self.folder.glob("*.arrow")))
        return (table for table in found if table is not None)

    def find(self, key: str) -> pyarrow.Table | None:
        """The memory-mapped table, if it is there and whole."""
        with self._lock(key):
            return self._open(key)

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def again(self, key: str) -> pyarrow.Table:
        """A table that `table` has already given and checked, mapped anew."""
        return _mapped(self._path(key))

    def table(self, key: str, schema: pyarrow.Schema, build: Callable[[], Iterable[Rows]]) -> pyarrow.Table:
        """The memory-mapped table. Of the processes that miss it, one builds it while the others wait."""
        path = self._path(key)
        with self._lock(key):
            if (found := self._open(key)) is not None:
                return found
            for stale in partials_of(path):
                stale.unlink()
            with atomic_path(path) as partial:
                with pyarrow.ipc.new_file(str(partial), schema) as writer:
                    for rows in build():
                        writer.write_batch(pyarrow.RecordBatch.from_pylist(rows, schema))
                write_text(_checksum_path(path), checksum_file(partial))  # First, so that no table lacks one.
            return _mapped(path)

    def _open(self, key: str) -> pyarrow.Table | None:
        """A damaged table is removed. One without a checksum is only checked for its form."""
        path = self._path(key)
        if not path.exists():
            return None
        stated = _checksum_path(path)
        try:
            if stated.exists() and stated.read_bytes() != checksum_file(path).encode():
                raise ValueError("its checksum does not match")
            table = _mapped(path)
            table.validate(full=not stated.exists())
            return table
        except (ValueError, OSError, pyarrow.ArrowException) as error:
            print(printable(f"note: {path} is damaged ({error}), and is prepared again"), file=sys.stderr)
            path.unlink()
            return None

    def _lock(self, key: str) -> FileLock:
        return FileLock(self._path(key).with_suffix(".lock"))

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.arrow"


def _checksum_path(table: Path) -> Path:
    return table.with_suffix(".checksum")


def _mapped(path: Path) -> pyarrow.Table:
    return pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()
