"""The finished part of a long `amgn predict`, kept beside its output until that is written."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from amgn.data.example import Example, Fact
from amgn.errors import UserError


class Entry(NamedTuple):
    answer: str
    supporting_facts: tuple[Fact, ...]
    dropped: tuple[int, ...]


class Journal:
    """Entries are found by the model and the question's content, so a stale one is never used."""

    def __init__(self, database: sqlite3.Connection, model: str) -> None:
        self._database, self._model = database, model

    def key(self, example: Example) -> str:
        content = [
            self._model,
            example.question,
            [[p.title, p.sentences, p.number] for p in example.paragraphs],
        ]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def get(self, key: str) -> Entry | None:
        row = self._database.execute("SELECT entry FROM finished WHERE key = ?", [key]).fetchone()
        if row is None:
            return None
        answer, facts, dropped = json.loads(row[0])
        return Entry(answer, tuple(f if isinstance(f, int) else tuple(f) for f in facts), tuple(dropped))

    def add(self, key: str, entry: Entry) -> None:
        self._database.execute("REPLACE INTO finished VALUES (?, ?)", [key, json.dumps(entry)])

    def commit(self) -> None:
        self._database.commit()


@contextmanager
def journal_for(out: Path, model: str) -> Iterator[Journal]:
    """The journal is removed once the block has succeeded. `model` identifies what makes the predictions."""
    path = out.with_name(f"{out.name}.unfinished")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS finished (key TEXT PRIMARY KEY, entry TEXT)")
            yield Journal(database, model)
    except sqlite3.Error as error:
        raise UserError(f"cannot keep the finished predictions in {path}: {error}") from None
    path.unlink(missing_ok=True)
