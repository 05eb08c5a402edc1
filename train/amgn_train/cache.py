"""Arrow tables on disk, each named by a hash of everything that decides its content."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow
from filelock import FileLock

from amgn.atomic import PARTIAL, atomic_path

Rows = list[dict[str, Any]]


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Path | None) -> None:
        default = Path(os.environ.get("AMGN_CACHE") or "~/.cache/amgn")
        self._folder = (folder or default).expanduser()
        self._folder.mkdir(parents=True, exist_ok=True)

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def table(self, key: str, schema: pyarrow.Schema, build: Callable[[], Iterable[Rows]]) -> pyarrow.Table:
        """The memory-mapped table. Of the processes that miss it, one builds it while the others wait."""
        path = self._path(key)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                for stale in self._folder.glob(f".{path.name}.*{PARTIAL}"):
                    stale.unlink()
                with atomic_path(path) as partial, pyarrow.ipc.new_file(str(partial), schema) as writer:
                    for rows in build():
                        writer.write_batch(pyarrow.RecordBatch.from_pylist(rows, schema))
        return pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.arrow"
