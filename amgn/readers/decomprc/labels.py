"""Decomposition labels: a user's file, or the packaged ones, which a language model wrote and labelled."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from amgn.data.files import read
from amgn.data.records import parse_question
from amgn.errors import UserError
from amgn.text.words import plain_spaces

PACKAGED = Path(__file__).with_name("model_labelled.jsonl")

_SPANS = {
    "original": (),
    "bridge": ("the description", "its head word"),
    "intersection": ("the first condition",),
    "comparison": ("the first entity", "the second"),
}


class Decomposition(NamedTuple):
    question: str
    route: str
    pointers: list[int]  # Characters, as `POINTERS` orders them.


def _locate(span: str, question: str, start: int, end: int) -> tuple[int, int]:
    words = r"\s+".join(map(re.escape, plain_spaces(span).split()))
    found = re.compile(rf"(?<!\w){words}(?!\w)").search(question, start, end) if words else None
    if not found:
        raise UserError(f"the span {span!r:.80} is not whole words of {question[start:end]!r:.200}")
    return found.span()


def parse_decomposition(id: str, record: Mapping[str, Any]) -> Decomposition:
    """Check one record of a file of decompositions, and find its spans in its question."""
    question, route = parse_question(record.get("question")), record.get("type")
    if not isinstance(route, str) or route not in _SPANS:
        raise UserError(f'"type" must be one of {", ".join(_SPANS)}, got {route!r:.80}')
    spans, wanted = record.get("spans") or [], _SPANS[route]
    if not isinstance(spans, list) or len(spans) != len(wanted) or not all(isinstance(s, str) for s in spans):
        raise UserError(f'for {route}, "spans" must be a list of texts: {" and ".join(wanted) or "none"}')
    pointers = list(_locate(spans[0], question, 0, len(question))) if spans else []
    if route == "bridge":
        pointers.insert(1, _locate(spans[1], question, *pointers)[0])
    elif route == "comparison":
        pointers += _locate(spans[1], question, pointers[1], len(question))
    return Decomposition(question, route, pointers)


def read_decompositions(path: Path | None) -> list[Decomposition]:
    """The labels in `path`, or else the packaged ones."""
    if path and not path.exists():
        raise UserError(f"reader.decompositions: no such file as {path}")
    return list(read(path or PACKAGED, parse_decomposition, unique_ids=False))
