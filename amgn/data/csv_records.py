"""Records from a CSV file, as pandas and spreadsheets write one."""

from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from amgn.data.fields import QUESTION_KEYS, Record
from amgn.errors import UserError
from amgn.utils.csv_text import DELIMITERS, csv_rows, split_line

_MAX_LINES_ABOVE = 20  # Titles and notes above the header.
_MAX_HEADER_CHARS = 100_000
_KNOWN = {*QUESTION_KEYS, "supporting_facts", "answer"}


def _header(text: TextIO) -> tuple[list[str], str]:
    """The column names and the delimiter, from the first line that names a known column among others."""
    for line in islice(iter(lambda: text.readline(_MAX_HEADER_CHARS), ""), _MAX_LINES_ABOVE + 1):
        for delimiter in DELIMITERS:
            names = ["_".join(cell.lower().split()) for cell in split_line(line, delimiter)]
            named = list(filter(None, names))
            if len(named) > 1 and not _KNOWN.isdisjoint(named):
                if len(set(named)) < len(named):
                    raise UserError("the header names a column twice")
                return names, delimiter
    raise UserError('not valid JSON, nor CSV whose header has a column "question"')


def csv_records(text: TextIO, max_row_chars: int) -> Iterator[Record]:
    """Each row by column name, with None for an empty cell. `text` must be opened with newline=""."""
    names, delimiter = _header(text)
    width = max(position for position, name in enumerate(names, 1) if name)
    for cells, _ in csv_rows(
        iter(lambda: text.readline(max_row_chars + 1), ""), delimiter, max_row_chars, strict=True
    ):
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < width or any(map(str.strip, cells[len(names) :])):
            raise UserError(f"the row has {len(cells)} cells, and the header {width}")
        yield {name: cell.strip() or None for name, cell in zip(names, cells, strict=False) if name}
