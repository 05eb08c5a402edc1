"""HTML -> blocks of the text that a browser shows. Markdown comes this way too."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from io import StringIO

from lxml import etree

from amgn.errors import UserError
from amgn.retrieval.documents.blocks import MAX_DEPTH, Block, too_deep
from amgn.retrieval.documents.outline import Outline
from amgn.retrieval.documents.tables import Cell, Table

UNSHOWN = frozenset({"script", "style", "template", "noscript", "iframe", "noembed", "noframes"})

STRUCK = frozenset({"del", "s", "strike"})

_LEVELS = {"title": 0, **{f"h{level}": level for level in range(1, 7)}}
_CELLS = frozenset({"td", "th"})
# Their parts make one block.
_GROUPS = frozenset({"ul", "ol", "dl", "menu", "select", "table", "blockquote", "pre"})
# A heading in one of these ends with it.
_SCOPES = frozenset({"li", "dd", "blockquote", "aside", "nav", "footer", "figure", "details", *_CELLS})
_PARTS = frozenset(
    {"p", "div", "hr", "dt", "tr", "caption", "figcaption", "summary", "option", "legend", "fieldset", "form"}
    | {"section", "article", "main", "header", "address", "center", "dialog", "textarea", "xmp", "body"}
    | {*_LEVELS, *_GROUPS, *_SCOPES}
)
# These stand apart from the words around them, within a line.
_SPACED = frozenset({"br", "img", "input", "button", "label", "svg", "text", "rt"})
_HIDING_STYLE = re.compile(
    r"display\s*:\s*none|visibility\s*:\s*(?:hidden|collapse)|text-decoration[\w-]*\s*:[^;]*line-through"
    r"|(?<![\w-])opacity\s*:\s*0(?![.\d]*[1-9])",
    re.IGNORECASE,
)
_EXPONENT = re.compile(r"[-\u2212]?\d")
_LISTS = frozenset({"ul", "ol", "dl", "menu"})
_LAST = "data-amgn-last"
_MOST_FED = 65_536


@dataclass
class _OpenTable:
    table: Table
    cells: list[Cell] = field(default_factory=list)  # Of the row so far.
    line: int = 0
    is_header: bool = True  # Whether that row has had only <th> and empty cells.
    cell: Cell | None = None  # The spans of the cell that is being read.


def _number(value: str | None) -> int | None:
    return int(value) if value and re.fullmatch(r"[0-9]{1,9}", value) else None


class _Reader:
    """The target of lxml's parser, which gives it balanced tags and no tree."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.line = 1  # Of what is being fed.
        self.shown_until = 1  # The line of the last thing that was not hidden.
        self.finished = False
        self._open: list[str] = []
        self._hidden_at = 0  # The depth of the outermost hidden element, if there is one.
        self._heading_at = 0
        self._groups = self._pre = 0
        self._numbers: list[int | None] = []  # For each list, its next item's, if it is ordered.
        self._tables: list[_OpenTable] = []
        self._text: list[str] = []
        self._text_line = 1
        self._marker = ""  # An item's number, or the "^" of an exponent, until text follows it.
        self._item = ""  # The tag of the item that has begun, until it has text.
        self._item_depth = 0
        self._link_at = 0  # The depth of an open link to a place in this document.
        self._after_link = False
        self._unlinked = False  # Whether the part has any word outside such a link.

    @property
    def _in_cell(self) -> bool:
        return bool(self._tables) and self._tables[-1].cell is not None

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._open.append(tag)
        if len(self._open) > MAX_DEPTH:
            raise too_deep(self.line)
        if self._hidden_at:
            return
        self.shown_until = self.line
        if self._hides(tag, attributes):
            self._hidden_at = len(self._open)
        elif tag in _PARTS:
            self._start_part(tag, attributes)
        elif tag in _SPACED:
            self._space()
        elif tag == "a" and attributes.get("href", "").startswith("#"):
            self._link_at = len(self._open)
        elif tag == "sup" and self._text and self._text[-1][-1].isdigit():
            self._marker = "^"
        elif tag == "meta" and (attributes.get("name"), attributes.get("content")) == ("generator", "amgn"):
            raise UserError("it is a page that amgn wrote")

    def _hides(self, tag: str, attributes: Mapping[str, str]) -> bool:
        if tag in UNSHOWN or tag in STRUCK or (tag in ("title", "desc") and "svg" in self._open):
            return True
        return bool(attributes) and bool(
            "hidden" in attributes or _HIDING_STYLE.search(attributes.get("style", ""))
        )

    def _start_part(self, tag: str, attributes: Mapping[str, str]) -> None:
        if self._in_cell and (tag in _LEVELS or tag in _CELLS or tag in ("table", "tr")):
            # The table lays out a page: the rest of this cell is read as if it stood outside.
            self._end_cell(self._tables[-1])
            self._end_row(self._tables[-1])
        self._end_part()
        self._groups += tag in _GROUPS
        self._pre += tag == "pre"
        if tag in ("li", "dt"):
            self._item, self._item_depth = tag, max(sum(name in _LISTS for name in self._open), 1)
        if tag == "pre":
            self.outline.start_code()
        elif tag in _LEVELS:
            self._heading_at = self._heading_at or len(self._open)
        elif tag in ("ul", "ol"):
            first = _number(attributes.get("start"))
            self._numbers.append(None if tag == "ul" else 1 if first is None else first)
        elif tag == "li" and self._numbers and (number := self._numbers[-1]) is not None:
            self._marker, self._numbers[-1] = f"{number}) ", number + 1
        elif tag == "table":
            self._tables.append(_OpenTable(Table(self.outline)))
        elif tag in _CELLS and self._tables and not self._heading_at:
            table = self._tables[-1]
            table.cell = Cell("", *(_number(attributes.get(span)) or 1 for span in ("colspan", "rowspan")))
            table.line = table.line if table.cells else self.line
        elif _LAST in attributes:
            self.finished = True

    def end(self, tag: str) -> None:
        depth = len(self._open)
        self._open.pop()
        if self._hidden_at:
            self._hidden_at = 0 if depth == self._hidden_at else self._hidden_at
            return
        self.shown_until = self.line
        self._link_at = 0 if depth == self._link_at else self._link_at
        if tag in _PARTS:
            self._end_element(tag, depth)
        elif tag in _SPACED:
            self._space()
        elif tag == "sup" and self._marker == "^":
            self._marker = ""

    def _end_element(self, tag: str, depth: int) -> None:
        if depth == self._heading_at:
            scope = max((at for at, name in enumerate(self._open, 1) if name in _SCOPES), default=0)
            self.outline.heading(self._take_text(), self._text_line, _LEVELS[tag], scope)
            self._heading_at = 0
        elif tag in _CELLS and self._in_cell:
            self._end_cell(self._tables[-1], is_header=tag == "th")
        elif tag in ("tr", "table") and self._tables:
            if tag == "tr" or self._tables[-1].cells:
                self._end_row(self._tables[-1])
            if tag == "table":
                self._tables.pop().table.end()
        elif tag in ("ul", "ol"):
            self._numbers.pop()
        self._groups -= tag in _GROUPS
        self._pre -= tag == "pre"
        self._marker = ""
        self._end_part()
        self._item = "" if tag in ("li", "dt") else self._item
        if tag in _SCOPES:
            self.outline.end_sections(depth)

    def data(self, text: str) -> None:
        if self._hidden_at:
            return
        if self._pre:
            *lines, text = text.split("\n")
            for line in lines:
                self._write(line)
                self._end_part()
                self.shown_until += 1
        self._write(text)

    def close(self) -> None:
        self._end_part()

    def _write(self, text: str) -> None:
        if words := text.lstrip():
            if not self._text:
                self._text_line = self.shown_until + text.count("\n", 0, len(text) - len(words))
            if self._marker and (self._marker != "^" or _EXPONENT.match(text)):
                self._text.append(self._marker)
            self._text.append(text)
            self._unlinked |= not self._link_at
            self._marker = ""
        elif text:
            self._space()
        self.shown_until += text.count("\n")

    def _space(self) -> None:
        if self._text:
            self._text.append(" ")

    def _take_text(self) -> str:
        text, self._text, self._unlinked = "".join(self._text), [], False
        return text

    def _end_part(self) -> None:
        if self._heading_at or self._in_cell:
            self._space()
            return
        is_link = bool(self._text) and not self._unlinked
        if self._text and (self._item or is_link):
            depth = self._item_depth if self._item else 1
            self.outline.add_item(
                self._take_text(), self._text_line, depth, is_term=self._item == "dt", is_link=is_link
            )
            self._item, self._after_link = "", is_link
        elif self._text:
            if self._after_link and not self._groups:
                self.outline.end_block()
            self.outline.add(self._take_text(), self._text_line)
            self._after_link = False
        # Word's table of contents is a run of paragraphs.
        if not (self._groups or self._after_link):
            self.outline.end_paragraph()

    def _end_cell(self, table: _OpenTable, *, is_header: bool = False) -> None:
        assert table.cell
        table.is_header &= is_header or not self._text
        table.cells.append(Cell(self._take_text(), table.cell.columns, table.cell.rows))
        table.cell = None

    def _end_row(self, table: _OpenTable) -> None:
        is_header = table.is_header and any(cell.text for cell in table.cells)
        table.table.add_row(table.cells, table.line, is_header=is_header)
        table.cells, table.is_header = [], True


def read_markup(pieces: Iterable[tuple[str, int]], outline: Outline) -> Iterator[Block]:
    """From a document's HTML in pieces, each with its line. The blocks follow those already in `outline`."""
    reader = _Reader(outline)
    parser = etree.HTMLParser(target=reader, huge_tree=True)
    for html, reader.line in pieces:
        # A refusal only takes effect at the end of what was fed.
        for start in range(0, len(html), _MOST_FED):
            parser.feed(html[start : start + _MOST_FED])
            yield from outline.take()
    parser.feed(f"<hr {_LAST}>")
    line = reader.shown_until
    parser.close()
    if not reader.finished:
        raise UserError(f"a comment, script, tag or hidden element near line {line} is never closed")
    yield from outline.finish()


def html_blocks(text: str) -> Iterator[Block]:
    return read_markup(((line, number) for number, line in enumerate(StringIO(text), 1)), Outline())
