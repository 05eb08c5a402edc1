"""Texts that a program holds -> blocks, as a corpus's records would give."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, repeat

from amgn.errors import UserError
from amgn.retrieval.documents.blocks import Block, Record
from amgn.retrieval.documents.corpus import TITLE_CHARS, corpus_block
from amgn.retrieval.documents.limits import Allowance

Text = str | Sequence[str]
Texts = Iterable[Text] | Mapping[str, Text]


def _column(values: Iterable[object], name: str, length: int | None = None) -> list:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UserError(f"{name} must be a list, got {values!r:.80}")
    column = list(values)
    if length not in (None, len(column)):
        raise UserError(f"there are {len(column):,} {name} for {length:,} texts")
    return column


def held_blocks(
    texts: Texts, titles: Iterable[str] | None, ids: Iterable[str | int] | None, allowance: Allowance
) -> Iterator[Block]:
    """The arguments are those of `Collection.from_texts`."""
    if isinstance(texts, Mapping):
        ids = list(texts) if ids is None else ids
        texts = texts.values()
    held = _column(texts, "texts")
    seen: set[str] = set()
    for text, title, id in zip(
        held,
        repeat("") if titles is None else _column(titles, "titles", len(held)),
        map(str, count() if ids is None else _column(ids, "ids", len(held))),
        strict=False,
    ):
        parts = [text] if isinstance(text, str) else text
        if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
            raise UserError(f"text {id!r:.80} must be a string or a list of sentences, got {text!r:.80}")
        if not isinstance(title, str) or len(title) > TITLE_CHARS:
            raise UserError(f"a title must be a string of up to {TITLE_CHARS} characters, got {title!r:.80}")
        if not id or id in seen:
            raise UserError(f"each text needs an id of its own, and {id!r:.80} is not one")
        seen.add(id)
        allowance.take_bytes(sum(map(len, parts)))
        yield corpus_block(Record(title, id, is_split=parts is text), parts, None)
