"""The finished part of a long `amgn predict`, kept beside its output until that is written."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from amgn.data.example import Example, Fact
from amgn.errors import UserError, regular_file
from amgn.utils.atomic import private_as
from amgn.utils.checksums import checksum_bytes

LOCK_SECONDS = 2  # Time for a killed command to let go.

_ALL = 2**62  # The limit of a run that has none.


class Entry(NamedTuple):
    answer: str
    supporting_facts: tuple[Fact, ...]
    dropped: tuple[int, ...]


class Job(NamedTuple):
    model: str  # Identifies all that makes the predictions.
    source: str
    limit: int | None


def digest_question(example: Example) -> str:
    content = [example.question, [[p.title, p.sentences, p.number] for p in example.paragraphs]]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


class Journal:
    """Entries are found by the model and the question's content, so a stale one is never used."""

    def __init__(self, database: sqlite3.Connection, job: Job) -> None:
        self._database, self._job = database, job
        self._source, self._limit = ascii(job.source), min(job.limit or _ALL, _ALL)

    def _seal(self, question: str, entry: bytes) -> bytes:
        return checksum_bytes(f"{self._job.model} {question} ".encode() + entry).encode()

    def get(self, question: str) -> Entry | None:
        """The entry for a `digest_question`. A damaged one counts as none, so it is predicted again."""
        row = self._database.execute(
            "SELECT CAST(entry AS BLOB), CAST(seal AS BLOB) FROM answers WHERE model = ? AND question = ?",
            [self._job.model, question],
        ).fetchone()
        if row is None or row[1] != self._seal(question, row[0] or b""):
            return None
        answer, facts, dropped = json.loads(row[0])
        return Entry(answer, tuple(f if isinstance(f, int) else tuple(f) for f in facts), tuple(dropped))

    def add(self, question: str, entry: Entry) -> None:
        text = json.dumps(entry).encode()
        self._database.execute(
            "REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?)",
            [self._job.model, question, self._source, self._limit, text, self._seal(question, text)],
        )

    def commit(self) -> None:
        self._database.commit()

    def finish(self, questions: Iterable[str]) -> int:
        """Forget the entries that the output now stands for. Returns how many are left, of other runs."""
        mine = "DELETE FROM answers WHERE model = ? AND run_limit <= ?"
        values = [self._job.model, self._limit]
        self._database.execute(f"{mine} AND source = ?", [*values, self._source])
        self._database.executemany(f"{mine} AND question = ?", ([*values, q] for q in questions))
        self.commit()
        return _count(self._database)


def _count(database: sqlite3.Connection) -> int:
    return database.execute("SELECT count(*) FROM answers").fetchone()[0]


def journal_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.unfinished")


@contextmanager
def hold_journal(out: Path) -> Iterator[sqlite3.Connection]:
    """Lock the journal of `out` against other commands. It is removed afterwards if it is empty."""
    path = journal_path(out)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(private_as(out))
    try:
        with closing(sqlite3.connect(regular_file(path), timeout=LOCK_SECONDS)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS answers "
                "(model, question, source, run_limit, entry, seal, PRIMARY KEY (model, question)); COMMIT"
            )
            try:
                yield database
            finally:
                database.rollback()
                if not _count(database):
                    path.unlink(missing_ok=True)  # While it is locked: the next command starts its own.
    except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite quotes a damaged schema in its message.
        raise _explained(error, out) from None


def _explained(error: Exception, out: Path) -> UserError:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_BUSY", "SQLITE_READONLY_DBMOVED")):
        return UserError(f"another command is predicting into {out}. Wait for it, or choose another --out.")
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
        return UserError(f"cannot keep the finished predictions in {journal_path(out)}: {error}")
    return UserError(f"{journal_path(out)} is damaged ({error}). Delete it to start again.")
