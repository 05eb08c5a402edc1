"""CSV and JSON -> a block for each row or record."""

import json
import re
import unicodedata
from collections.abc import Iterator
from io import StringIO
from itertools import chain, islice
from typing import Any, TextIO

from amgn.retrieval.documents.blocks import MAX_DEPTH, Block, shorten, too_deep
from amgn.retrieval.documents.corpus import corpus_block, corpus_entry, whole_characters
from amgn.retrieval.documents.outline import Outline
from amgn.retrieval.documents.tables import Cell, Table, key_field, row_sentences
from amgn.utils.csv_text import DELIMITERS, csv_rows, layout
from amgn.utils.json_text import json_values

_TITLE = "title"
# Fields that hold running text, which needs no name before it.
_PROSE = frozenset({"text", "content", "contents", "body", "passage", "paragraph_text", "sentences"})

_SAMPLE_LINES, _SAMPLE_CHARS = 50, 100_000
_EXCEL_SEPARATOR = re.compile(r"\A\"?sep=.\"?$", re.MULTILINE)


def _rows(text: str, delimiter: str) -> Iterator[tuple[list[str], int]]:
    """Those that are not empty, without their last empty cells, each with its line."""
    for row, line in csv_rows(StringIO(text), delimiter):
        if width := max((at for at, cell in enumerate(row, 1) if cell.strip()), default=0):
            yield row[:width], line


def _groups(names: list[str], following: list[list[str]]) -> list[Cell]:
    """A header's cells if they are merged over a second row of names, and else none.

    A spreadsheet saves a merged cell as its text and then empty cells.
    """
    second, third = (*following, [], [])[:2]
    names = names + [""] * (len(second) - len(names))
    starts = [at for at, name in enumerate(names) if name.strip() or at == 0]
    has_names = len(second) == len(names) and all(cell.strip()[:1].isalpha() for cell in second[1:])
    gaps, figures_follow = len(names) - len(starts), any(cell.strip()[:1].isdigit() for cell in third[1:])
    if not (has_names and gaps and (figures_follow or gaps > 1)):
        return []
    return [Cell(names[at], end - at) for at, end in zip(starts, [*starts[1:], len(names)], strict=True)]


def csv_blocks(text: str, delimiters: str = DELIMITERS) -> Iterator[Block]:
    """The header is the first row of over half the table's width. Rows above it are the table's headings."""
    text = _EXCEL_SEPARATOR.sub("", text)
    delimiter, width = layout(
        [line[:_SAMPLE_CHARS] for line in islice(StringIO(text), _SAMPLE_LINES)], delimiters
    )
    outline, rows = Outline(), _rows(text, delimiter)
    header: list[str] = []
    for row, line in rows:
        if len(row) > min(width / 2, 2):
            header = row
            break
        outline.heading(" ".join(row), line, level=line)
    names = [name.strip().lower() for name in header]
    title = names.index(_TITLE) if _TITLE in names else None
    unnamed = not {_TITLE, *_PROSE}.isdisjoint(names)
    table, ahead = Table(outline, corner=not unnamed), list(islice(rows, 2))
    if groups := [] if unnamed or not header else _groups(header, [row for row, _ in ahead]):
        table.add_row(groups, line, is_header=True)
        header, line = ahead.pop(0)
    if header:
        shown = ("" if name.strip().lower() in (_TITLE, *_PROSE) else name for name in header)
        table.add_row(map(Cell, shown), line, is_header=True)
    for row, line in chain(ahead, rows):
        key = "" if title is None else "".join(row[title : title + 1])
        if title is not None:
            outline.heading(key, line, level=1, scope=1)
        table.add_row(
            [Cell("" if at == title else cell) for at, cell in enumerate(row)], line, key=key.strip()
        )
        yield from outline.take()
    outline.end_sections(scope=1)
    table.end()
    yield from outline.finish()


class _Object(list[tuple[str, Any]]):
    """A JSON object's fields. A dict would keep only the last of those with one name."""


def _say(value: Any, line: int, depth: int = 1) -> str:
    """A JSON value as text. Numbers are already text, as the file spells them."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", whole_characters(value))
    if not isinstance(value, list):
        return "" if value is None else json.dumps(value)
    if depth > MAX_DEPTH:
        raise too_deep(line)
    items = []
    for name, item in value if isinstance(value, _Object) else (("", item) for item in value):
        if text := _say(item, line, depth + 1):
            text = f"({text})" if isinstance(item, _Object) else text
            items.append(f"{_say(name, line)}: {text}" if name else text)
    return ("; " if isinstance(value, _Object) else ", ").join(items)


def _field(value: Any, line: int) -> str:
    text = _say(value, line, 2)
    return f"({text})" if text and isinstance(value, _Object) else text


def _add_record(outline: Outline, record: Any, line: int) -> None:
    fields = record if isinstance(record, _Object) else [("text", record)]
    titles = [value for name, value in fields if name.lower() == _TITLE]
    outline.heading(title := _say(titles, line), line, level=1)
    prose = (value if type(value) is list else [value] for name, value in fields if name.lower() in _PROSE)
    said = [("", _say(part, line)) for parts in prose for part in parts]
    others = ((name, value) for name, value in fields if name.lower() not in (_TITLE, *_PROSE))
    said += ((_say(name, line), text) for name, value in others if (text := _field(value, line)))
    key = None if title else key_field(said)
    outline.add_row(row_sentences(said, title), line, "" if key is None else shorten(said[key][0]))


_DECODER = json.JSONDecoder(
    object_pairs_hook=_Object,
    parse_int=str,
    parse_float=str,
    parse_constant=lambda name: None if name == "NaN" else name,  # pandas' missing value.
    strict=False,
)


def json_blocks(text: TextIO, max_record_chars: int) -> Iterator[Block]:
    """From JSON Lines, or from an array of records. Only one record is held at a time."""
    outline = Outline()
    for record, line in json_values(text, max_record_chars, _DECODER.raw_decode):
        if isinstance(record, _Object) and (entry := corpus_entry(record)):
            yield from outline.finish()
            others = _say(_Object(entry.others), line)
            yield corpus_block(entry.record, [*entry.parts, others] if others else entry.parts, line)
        else:
            _add_record(outline, record, line)
            yield from outline.take()
    yield from outline.finish()
