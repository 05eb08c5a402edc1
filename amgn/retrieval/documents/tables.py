"""A table as a passage for each row, and a sentence for each cell that names its row and its column."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from amgn.retrieval.documents.blocks import shorten, single_spaced
from amgn.retrieval.documents.outline import Outline

_MOST_SPANNED = 50  # Columns that one cell may span, and in which a cell may span rows.
_NUMBERS = re.compile(r"\d+")

Placed = dict[int, str]  # A row's texts by column. A cell stands in every column that it spans.


class Cell(NamedTuple):
    text: str
    columns: int = 1
    rows: int = 1


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."


def row_sentences(fields: Sequence[tuple[str, str]], key: str = "") -> Iterator[str]:
    """A row's (name, text) pairs as "KEY \u2013 name: text.", in the document's own words.

    Read as one run of text, a cell is often taken for its neighbour. The key is by default the first named
    field's text, and its name is then left to the caller.
    """
    first = key_field(fields) if not key else None
    key = key or ("" if first is None else fields[first][1])
    for at, (name, text) in enumerate(fields):
        if at == first:
            yield from [text] * (shorten(text) != text)
        elif name:
            yield _sentence(f"{shorten(key)} \u2013 {name}: {text}" if key else f"{name}: {text}")
        else:
            yield text


def key_field(fields: Sequence[tuple[str, str]]) -> int | None:
    """The first named field, if there is another to say something of it."""
    named = [at for at, (name, _) in enumerate(fields) if name]
    return named[0] if len(named) > 1 else None


def _is_like(first: Placed, second: Placed) -> bool:
    """Whether both are rows of data: some column has numbers of one length in both."""
    lengths = (
        {c: [len(n) for n in _NUMBERS.findall(text)] for c, text in row.items()} for row in (first, second)
    )
    above, below = lengths
    return any(shape and shape == below.get(column) for column, shape in above.items())


class Table:
    """Takes a table's rows in order. Where none is marked as its header, the first ones may be.

    Two columns with no header are a form, whose rows each name their own value.
    """

    def __init__(self, outline: Outline, *, corner: bool = True) -> None:
        """Without `corner`, a first column that has no name holds running text."""
        self._outline, self._has_corner = outline, corner
        self._names: Placed = {}
        self._unsaid: set[int] = set()  # The columns whose whole name is in no passage yet.
        self._cut = False
        self._header: list[tuple[Placed, int]] = []
        self._waiting: list[tuple[Placed, int]] = []  # A first row, until the second tells what it is.
        self._spans: dict[int, tuple[int, Cell]] = {}  # By first column: the last row that a cell reaches.
        self._row, self._has_body = 0, False

    def _place(self, cells: Iterable[Cell]) -> Placed:
        """The next row, with the cells that reach down from the rows above."""
        self._row += 1
        self._spans = {at: span for at, span in self._spans.items() if span[0] >= self._row}
        placed = {at + n: cell.text for at, (_, cell) in self._spans.items() for n in range(cell.columns)}
        column = 0
        for text, columns, rows in cells:
            while column in placed:
                column += 1
            text, columns = single_spaced(text), min(columns, _MOST_SPANNED)
            placed |= dict.fromkeys(range(column, column + columns), shorten(text)) | {column: text}
            if rows > 1 and column < _MOST_SPANNED:
                self._spans[column] = self._row + rows - 1, Cell(shorten(text), columns)
            column += columns
        return {column: text for column, text in sorted(placed.items()) if text}

    def add_row(self, cells: Iterable[Cell], line: int, *, is_header: bool = False, key: str = "") -> None:
        """`is_header` is whether the document marks it so. `key` names it, in place of its first cell."""
        row = self._place(cells)
        if is_header and not self._has_body:
            self._settle_first_row(None)
            self._name_columns(row, line)
        elif row and not (self._has_body or self._header or self._waiting) and max(row) >= 2:
            self._waiting.append((row, line))
        elif row:
            guessed = bool(self._waiting)
            self._settle_first_row(row)
            if guessed and not self._has_body and self._completes_header(row):
                self._name_columns(row, line)
            elif all(row != header for header, _ in self._header):  # A long table repeats its header.
                self._say(row, line, key, named=not is_header)

    def _settle_first_row(self, second: Placed | None) -> None:
        if self._waiting:
            first, line = self._waiting.pop()
            if second and (len(set(first.values())) == 1 or not _is_like(first, second)):
                self._name_columns(first, line)
            else:
                self._say(first, line)

    def _completes_header(self, row: Placed) -> bool:
        """Whether it tells apart columns that the header so far only groups."""
        grouped = [c for c, name in self._names.items() if name == self._names.get(c + 1)]
        return any(row.get(c) != row.get(c + 1) for c in grouped)

    def _name_columns(self, row: Placed, line: int) -> None:
        """The names of several rows are joined."""
        self._header.append((row, line))
        if 0 not in row and len(row) > 1 and self._has_corner:
            self._names.setdefault(0, " ")  # The rows' own names stand under an empty corner.
        self._unsaid.update(row)
        for column, text in row.items():
            above = self._names.get(column, "")
            name = above if above.endswith(text) else f"{above} {text}".lstrip()
            self._names[column] = shorten(name)
            self._cut |= self._names[column] != name

    def _say(self, row: Placed, line: int, key: str = "", *, named: bool = True) -> None:
        self._has_body, names = True, self._names if named else {}
        first = next(iter(row))
        # A cell is said once where its columns have one name, and the first is said once in any case.
        kept = [
            column
            for column, text in row.items()
            if column == first
            or not (shorten(row.get(column - 1, "")) == text and names.get(column) == names.get(column - 1))
        ]
        if len(set(map(shorten, row.values()))) == 1 and len(row) > 1 and len(row) == len(names):
            kept, names = [first], {}  # It spans the table, as a section's name does.
        fields = [(names.get(column, ""), row[column]) for column in kept]
        self._unsaid.difference_update(kept if names else ())
        if not names:
            separator = ": " if len(fields) == 2 else "; "
            self._outline.add_row([_sentence(separator.join(text for _, text in fields))], line)
            return
        at = None if key else key_field(fields)
        self._outline.add_row(row_sentences(fields, key), line, "" if at is None else fields[at][0])

    def end(self) -> None:
        """The header is a row of its own if the other rows do not say all of it."""
        self._settle_first_row(None)
        if self._unsaid or self._cut:
            for row, line in self._header:
                self._outline.add_row(["; ".join(dict.fromkeys(row.values()))], line)
