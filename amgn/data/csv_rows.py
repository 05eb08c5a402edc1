"""Records from a CSV file, as pandas and spreadsheets write one."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from amgn.data.fields import QUESTION_KEYS, Record
from amgn.errors import UserError
from amgn.utils.json_text import CutOffError

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE = 20  # Titles and notes above the header.
_MAX_HEADER_CHARS = 100_000
_KNOWN = {*QUESTION_KEYS, "supporting_facts", "answer"}

csv.field_size_limit(2**31 - 1)  # It has no setting for one reader. We limit a whole row instead.


def _header(text: TextIO) -> tuple[list[str], str]:
    """The column names and the delimiter, from the first line that names a known column among others."""
    for line in islice(iter(lambda: text.readline(_MAX_HEADER_CHARS), ""), _MAX_LINES_ABOVE + 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = ["_".join(cell.lower().split()) for cell in cells]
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
    room = max_row_chars

    def lines() -> Iterator[str]:
        nonlocal room
        while line := text.readline(room + 1):
            if (room := room - len(line)) < 0:
                raise UserError(f"one row unpacks past the limit of {max_row_chars:,} characters")
            yield line

    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True):
            room = max_row_chars
            if not any(map(str.strip, cells)):
                continue
            if len(cells) < width or any(map(str.strip, cells[len(names) :])):
                raise UserError(f"the row has {len(cells)} cells, and the header {width}")
            yield {name: cell.strip() or None for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        fault = CutOffError if "end of data" in str(error) else UserError
        raise fault(f"not valid CSV: {error}") from None
