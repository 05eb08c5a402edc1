"""Reading the labels that predictions are scored against."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from amgn.data.example import Convention, Labels
from amgn.data.files import read
from amgn.data.records import parse_labels
from amgn.errors import UserError


def shared_convention(conventions: Iterable[Convention], source: str | Path) -> Convention:
    """The format of one prediction file for all these questions."""
    found = set(conventions)
    if "musique" in found and len(found) > 1:
        raise UserError(
            f"{source} mixes MuSiQue's questions with others, which are cited differently. Split it."
        )
    if len(found) == 1:
        return found.pop()
    return "2wiki" if "2wiki" in found else "hotpotqa"


def _aliases(_: str, record: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
    lists = [record.get("aliases"), record.get("demonyms", [])]
    if "Q_id" not in record or not all(
        isinstance(x, list) and all(isinstance(n, str) for n in x) for x in lists
    ):
        raise UserError('it must have "Q_id" and a list of "aliases", as in 2Wiki\'s id_aliases.json')
    return str(record["Q_id"]), (*record["aliases"], *record.get("demonyms", []))


def read_labels(source: str, aliases: Path | None = None) -> dict[str, Labels]:
    """By id. `aliases` is 2WikiMultihopQA's list of other names for each answer."""
    names = dict(read(aliases, _aliases, unique_ids=False)) if aliases else {}
    rows = list(read(source, lambda id, record: (id, parse_labels(record), record.get("answer_id"))))
    if aliases and all(answer_id is None for _, _, answer_id in rows):
        raise UserError(f'{aliases} cannot be used: no record of {source} has an "answer_id"')
    return {
        id: replace(labels, aliases=labels.aliases + names.get(str(answer_id), ()))
        for id, labels, answer_id in rows
    }
