"""A table's rows as sentences, with each cell after its column's name."""

from collections.abc import Iterable
from typing import NamedTuple

from amgn.retrieval.documents.blocks import Outline, shorten, single_spaced

_MOST_SPANNED = 50  # Columns that one cell may span, and in which a cell may span rows.


class Cell(NamedTuple):
    text: str
    columns: int = 1
    rows: int = 1


class Table:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._names: dict[int, str] = {}
        self._unsaid: set[int] = set()  # The columns whose whole name is in no row yet.
        self._cut = False
        self._header: list[tuple[str, int]] = []
        self._spans: dict[int, tuple[int, Cell]] = {}  # By first column: the last row that a cell reaches.
        self._row = 0

    @property
    def has_body(self) -> bool:
        return self._row > len(self._header)

    def _place(self, cells: Iterable[Cell]) -> list[tuple[int, Cell]]:
        """The next row's cells by their first columns, with those that reach down from the rows above."""
        self._row += 1
        self._spans = {at: span for at, span in self._spans.items() if span[0] >= self._row}
        placed, column = {at: cell for at, (_, cell) in self._spans.items()}, 0
        for text, columns, rows in cells:
            while column in placed:
                column += placed[column].columns
            placed[column] = cell = Cell(single_spaced(text), min(columns, _MOST_SPANNED))
            if rows > 1 and column < _MOST_SPANNED:
                self._spans[column] = self._row + rows - 1, cell._replace(text=shorten(cell.text))
            column += cell.columns
        return [(column, cell) for column, cell in sorted(placed.items()) if cell.text]

    def name_columns(self, cells: Iterable[Cell], line: int) -> None:
        """A row of the header. The names of several rows are joined."""
        placed = self._place(cells)
        self._header.append(("; ".join(cell.text for _, cell in placed), line))
        for first, cell in placed:
            self._unsaid.add(first)
            for column in range(first, first + cell.columns):
                above = self._names.get(column, "")
                name = above if above.endswith(cell.text) else f"{above} {cell.text}".lstrip()
                self._names[column] = shorten(name)
                self._cut |= self._names[column] != name

    def add_row(self, cells: Iterable[Cell], line: int, *, named: bool = True) -> None:
        placed, names = self._place(cells), self._names if named else {}
        if named and self._unsaid:
            self._unsaid.difference_update(column for column, _ in placed)
        said = (f"{names[column]}: {cell.text}" if column in names else cell.text for column, cell in placed)
        self._outline.add("; ".join(said), line)

    def end(self) -> None:
        """The header is a row of its own if the other rows do not say all of it."""
        if self._unsaid or self._cut:
            for text, line in self._header:
                self._outline.add(text, line)
