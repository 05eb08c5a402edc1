"""The layouts in which corpora keep a titled text: plain, BEIR's, FlashRAG's and HotpotQA's dump."""

import html
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from amgn.errors import UserError
from amgn.retrieval.documents.blocks import Block, Record, single_spaced

TITLE_CHARS = 300  # Wikipedia's titles have up to 255 bytes.

_ID_KEYS = ("_id", "id", "docid", "idx")
_TEXT_KEYS = ("sentences", "text", "contents")
_DUMP_KEYS = frozenset({"url", "charoffset", "text_with_links", "charoffset_with_links"})
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Entry(NamedTuple):
    record: Record
    parts: Sequence[str]
    others: list[tuple[str, Any]]  # The fields that are none of the layout's.


def whole_characters(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return text if text.isascii() else _HALF_CHARACTER.sub("\ufffd", text)


def _flashrag(contents: str, title: str) -> tuple[str, str]:
    """Its first line is the title, which may be in quotes."""
    first, _, rest = contents.partition("\n")
    first = first[1:-1] if first.startswith('"') and first.endswith('"') else first
    return (first, rest) if rest and len(first) <= TITLE_CHARS and title in ("", first) else (title, contents)


def corpus_entry(fields: Sequence[tuple[str, Any]]) -> Entry | None:
    """A JSON object's text, title and id, if it is in one of the layouts. Its numbers come as text."""
    rest = dict(fields)
    if len(rest) < len(fields):
        return None
    id = next((rest.pop(key) for key in _ID_KEYS if isinstance(rest.get(key), str)), None)
    key = next((key for key in _TEXT_KEYS if key in rest), "")
    title, text = rest.pop("title", None) or "", rest.pop(key, None)
    if not isinstance(title, str) or len(title) > TITLE_CHARS or not (title or id):
        return None
    if type(text) is list and all(isinstance(sentence, str) for sentence in text):
        others = [
            field for field in rest.items() if field[0] not in _DUMP_KEYS and field[0] not in _TEXT_KEYS[1:]
        ]
        return Entry(Record(title, id, is_split=True), text, others)
    if type(text) is list and not _DUMP_KEYS.isdisjoint(rest.keys() - {"url"}):
        raise UserError(
            "it is HotpotQA's dump of whole articles, whose text has links in it. Use the dump of abstracts."
        )
    if not isinstance(text, str):
        return None
    if key == "contents":
        title, text = _flashrag(text, title)
    if rest.keys() <= ({"metadata"} if "_id" in dict(fields) else set()):
        return Entry(Record(title, id, is_split=False, stands_alone=bool(id)), [text], [])
    # It is a row, and a question may ask for any of its fields.
    others = [field for field in fields if field[0] not in ("title", key)]
    return Entry(Record(title, id, is_split=False, stands_alone=False), [text], others)


def _plain(text: str) -> str:
    return single_spaced(unicodedata.normalize("NFC", whole_characters(text)))


def corpus_block(record: Record, parts: Sequence[str], line: int | None) -> Block:
    """A blank sentence keeps its place. A record with no text has its title as its text."""
    heading, plain = _plain(html.unescape(record.title)), tuple(map(_plain, parts))
    plain = (plain if record.is_split else tuple(filter(None, plain))) if any(plain) else (heading,)
    id = record.id and whole_characters(record.id)
    record = record._replace(title=whole_characters(record.title), id=id)
    return Block(plain, (line,) * len(plain), (heading,) if heading else (), record=record)
