"""PDF -> blocks. Its paragraphs, headings and tables are told from where its text stands, and how large."""

import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest

import pypdfium2

from amgn.errors import UserError
from amgn.retrieval.documents.blocks import Block
from amgn.retrieval.documents.limits import Allowance
from amgn.retrieval.documents.outline import Outline
from amgn.retrieval.documents.pdf_page import Run, read_page
from amgn.retrieval.documents.tables import Cell, Table

_PDFIUM = threading.Lock()  # It is not safe for threads.
# In units of the font's size.
_LEADING, _INDENT = 1.6, 0.8
_HEADING = 1.12  # Of the size that most of the text has.
_HEADING_LINES = 3
_MARKER = re.compile(
    r"[\u2022\u25aa\u25e6\u25cf\u2023\uf0b7\uf0a7]|\d{1,2}(?:\.\d{1,2})*[.)]|\d{1,2}(?:\.\d{1,2})+"
)
_BULLET = re.compile(r"[\u2022\u25aa\u25e6\u25cf\u2023\uf0b7\uf0a7] ?")
_BROKEN = re.compile(r"(\w+)-$")
_WORD = re.compile(r"\w+")
_COMPOUND = re.compile(r"(\w+)-(?=(\w+))")
_CONTENTS = re.compile(r"(.{1,200}?) ?(?:\. ?){4,}+\d{1,4}")


@dataclass
class _Box:
    """A paragraph, a heading or a cell."""

    lines: list[Run]

    @property
    def left(self) -> float:
        return min(line.left for line in self.lines)

    @property
    def right(self) -> float:
        return max(line.right for line in self.lines)

    @property
    def size(self) -> float:
        return round(self.lines[0].size, 1)

    def continues_with(self, line: Run) -> bool:
        last = self.lines[-1]
        below = 0 < last.baseline - line.baseline < _LEADING * last.size
        alike = (
            abs(line.size - last.size) < 0.1 * last.size and line.left < last.right and last.left < line.right
        )
        indented = len(self.lines) > 1 and line.left - last.left > _INDENT * last.size
        return (
            below
            and alike
            and not (indented and last.text.endswith((".", ":")))
            and not _BULLET.match(line.text)
        )

    def is_before(self, other: "_Box") -> bool:
        """Whether the two stand side by side."""
        (top, bottom), (its_top, its_bottom) = (
            (b.lines[0].baseline, b.lines[-1].baseline) for b in (self, other)
        )
        return self.right <= other.left and max(bottom, its_bottom) - min(top, its_top) < self.size / 2


def _is_beside(line: Run, following: Run | None) -> bool:
    return bool(
        following and following.left >= line.right and abs(following.baseline - line.baseline) < line.size / 2
    )


def _rows(runs: Sequence[Run]) -> list[list[_Box]]:
    """Lines become boxes, and boxes that stand side by side become rows."""
    boxes: list[_Box] = []
    for line, following in zip_longest(runs, runs[1:]):
        if boxes and boxes[-1].continues_with(line) and not _is_beside(line, following):
            boxes[-1].lines.append(line)
        else:
            boxes.append(_Box([line]))
    rows: list[list[_Box]] = []
    for box in boxes:
        if rows and rows[-1][-1].is_before(box):
            rows[-1].append(box)
        else:
            rows.append([box])
    return list(map(_without_marker, rows))


def _without_marker(row: list[_Box]) -> list[_Box]:
    """An item's or a section's number is no column."""
    if len(row) != 2 or len(row[0].lines) > 1 or not _MARKER.fullmatch(marker := row[0].lines[0].text):
        return row
    first, *rest = row[1].lines
    return [_Box([replace(first, text=f"{marker} {first.text}"), *rest])]


def _cells(row: Sequence[_Box], columns: Sequence[_Box]) -> Iterator[_Box | None]:
    """Each box under the column that it overlaps most or lies nearest to, with None for an empty cell."""
    at = 0
    for position, box in enumerate(row):
        free = range(at, max(len(columns) - (len(row) - position) + 1, 0))
        nearest = max(
            free, key=lambda c: min(box.right, columns[c].right) - max(box.left, columns[c].left), default=at
        )
        yield from [*[None] * (nearest - at), box]
        at = nearest + 1


class _Reader:
    """An outline counts lines, and here those are pages."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.outline, sizes = Outline(), Counter[float]()
        for run in runs:
            sizes[round(run.size, 1)] += len(run.text)
        self._body = max(sizes, key=sizes.__getitem__)
        self._large = {run.text for run in runs if run.size > _HEADING * self._body}
        self._compounds = {pair for run in runs for pair in _COMPOUND.findall(run.text.lower())}
        self._table: tuple[Table, list[_Box], int] | None = None  # With its columns and its last page.

    def _text(self, box: _Box) -> str:
        """A word that a line's end has broken is joined, unless the document hyphenates it elsewhere too."""
        pieces = []
        for line, following in zip_longest(box.lines, box.lines[1:]):
            before = _BROKEN.search(line.text[-60:])
            after = following and _WORD.match(following.text)
            if before and after:
                broken = before[1].isalpha() and after[0].isalpha() and after[0].islower()
                hyphenated = (before[1].lower(), after[0]) in self._compounds
                pieces.append(line.text[:-1] if broken and not hyphenated else line.text)
            else:
                pieces.append(f"{line.text} ".replace("\xad ", ""))
        return unicodedata.normalize("NFC", "".join(pieces).strip())

    def end_table(self) -> None:
        if self._table:
            self._table[0].end()
        self._table = None

    def _goes_on(self, row: list[_Box], page: int) -> bool:
        """Whether a row has the columns of a table on the page before."""
        _, columns, last_page = self._table or (None, [], page)
        if last_page != page - 1 or len(row) != len(columns):
            return False
        return all(a.left < b.right and b.left < a.right for a, b in zip(row, columns, strict=True))

    def _add_table(self, rows: list[list[_Box]], page: int) -> None:
        widest = max(rows, key=len)
        if self._table and self._goes_on(widest, page):
            table, columns, _ = self._table
        else:
            self.end_table()
            table, columns = Table(self.outline), widest
        for row in rows:
            table.add_row([Cell(self._text(box) if box else "") for box in _cells(row, columns)], page)
        self._table = table, columns, page

    def add_page(self, runs: Sequence[Run], page: int) -> None:
        for is_table, group in groupby(_rows(runs), key=lambda row: len(row) > 1):
            rows = list(group)
            if is_table and (len(rows) > 1 or self._goes_on(rows[0], page)):
                self._add_table(rows, page)
                continue
            boxes = [box for row in rows for box in row]
            # A lone row is one line, such as a running head. Long boxes side by side are columns of text.
            if is_table and all(len(box.lines) == 1 for box in boxes):
                lines = [box.lines[0] for box in boxes]
                boxes = [_Box([replace(lines[0], text=" ".join(line.text for line in lines))])]
            for box in boxes:
                self._add_box(box, page)
        self.outline.end_block()

    def _add_box(self, box: _Box, page: int) -> None:
        # A table of contents only repeats the headings, and would take the place of what is under them.
        entries = ((line, _CONTENTS.fullmatch(line.text)) for line in box.lines)
        box = _Box([line for line, entry in entries if not (entry and entry[1] in self._large)])
        if not (text := self._text(box)):
            return
        if box.size > _HEADING * self._body and len(box.lines) <= _HEADING_LINES and len(text) > 1:
            self.end_table()
            self.outline.heading(text, page, level=round(10_000 / box.size))
        elif bullet := _BULLET.match(text):
            self.outline.add_item(text[bullet.end() :], page, depth=1)
        else:
            self.outline.end_block()
            self.outline.add(text, page)
            self.outline.end_paragraph()


def _pages(content: bytes, allowance: Allowance) -> list[tuple[list[Run], bool]]:
    if b"%%EOF" not in content.rstrip(b"\0")[-1024:]:  # PDFium would read what is left, and say nothing.
        raise UserError("it is damaged or cut off, as by a truncated download. Fetch it again.")
    pages = []
    try:
        with _PDFIUM, pypdfium2.PdfDocument(content) as document:
            for page in document:
                pages.append(read_page(page))
                page.close()
                allowance.take_bytes(sum(len(run.text) for run in pages[-1][0]))
    except pypdfium2.PdfiumError as error:
        raise UserError(
            "it needs a password" if "password" in str(error) else f"it is damaged: {error}"
        ) from None
    return pages


def pdf_blocks(content: bytes, allowance: Allowance) -> Iterator[Block]:
    """Each has its page. A page that has an image and no text gives a block with no parts."""
    pages = _pages(content, allowance)
    if not (runs := [run for page, _ in pages for run in page]):
        raise UserError("it holds no text. A scan needs OCR first")
    reader = _Reader(runs)
    for number, (page, has_image) in enumerate(pages, 1):
        reader.add_page(page, number)
        if has_image and not page:
            yield Block((), (), page=number)
    reader.end_table()
    for block in reader.outline.finish():
        yield replace(block, lines=(None,) * len(block.lines), page=block.lines[0])
