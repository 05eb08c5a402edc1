"""Gathering a document's paragraphs, items and rows into blocks, each under every heading above it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from amgn.retrieval.documents.blocks import NAME_CHARS, Block, shorten, single_spaced
from amgn.text.words import is_blank

_MOST_HEADINGS = 12
_MOST_PARTS = 1_000  # A long list is handed on in blocks of this many, so that it is never held twice.
_LEAD_CHARS = 200  # Of an introduction that is repeated before each of its items.
_FEWEST_CONTENTS, _MOST_BARE = 3, 20
# An item that says something of its own, and is not one name among several.
_STATEMENT = re.compile(r"(?:\S+ ){8}|.*?\S(?::| =| [-\u2013\u2014]) \S")
_SECTION = re.compile(r"((\d{1,2})((?:\.\d{1,2})*))(\.?) (?=[^\W\d_])")


@dataclass
class _Heading:
    scope: int
    level: int
    text: str
    name: str  # As titles have it.
    line: int
    said: bool = False  # Whether a block has it as a heading.


class _Part(NamedTuple):
    text: str
    line: int
    depth: int = 0  # Of the list whose item it opens, or 0.
    stands_alone: bool = False
    is_link: bool = False  # Whether it only leads to another place in the document.


def _by_item(parts: list[_Part]) -> Iterator[list[_Part]]:
    """Each item that stands alone, after what introduces it. Read together, one is taken for the next."""
    group: list[_Part] = []
    above: list[_Part] = []  # The introduction, and the items that the current one is within.
    alone_at = 0
    for at, part in enumerate(parts):
        if part.depth:
            above = [outer for outer in above if outer.depth < part.depth]
            if part.stands_alone or part.depth <= alone_at:
                leads = [outer for outer in above if len(outer.text) <= _LEAD_CHARS][-2:]
                if any(held not in leads for held in group):
                    yield group
                group, alone_at = (
                    [lead._replace(line=part.line) for lead in leads],
                    part.depth * part.stands_alone,
                )
        if part.depth or at == 0:
            above.append(part)
        group.append(part)
    yield group


class Outline:
    """Headings that have nothing under them, or are too long for a title, are also read as text."""

    def __init__(self) -> None:
        self._headings: list[_Heading] = []
        self._parts: list[_Part] = []
        self._blocks: list[Block] = []
        self._waits = False  # Whether the parts are an ended paragraph, which may introduce what follows.
        self._chapter = 0
        self._bare: Block | None = None  # The last block, if it is of headings alone.

    def _append(self, part: _Part) -> None:
        if not is_blank(part.text):
            if self._waits:
                self.end_block()
            self._parts.append(part)
            if len(self._parts) == _MOST_PARTS:
                self.end_block()

    def add(self, text: str, line: int) -> None:
        """One more part of the current block."""
        self._append(_Part(single_spaced(text), line))

    def add_item(
        self, text: str, line: int, depth: int, *, is_term: bool = False, is_link: bool = False
    ) -> None:
        """The first part of an item of a list, or of a list so many deep."""
        if self._waits and self._parts[-1].text.endswith(":"):
            self._waits = False
        text = single_spaced(text)
        self._append(
            _Part(text, line, depth, not is_link and (is_term or bool(_STATEMENT.match(text))), is_link)
        )

    def add_row(self, sentences: Iterable[str], line: int, heading: str = "") -> None:
        """A table's row, as a block of its own. `heading` says what kind of thing it is about."""
        self.end_block()
        self._emit([_Part(single_spaced(text), line) for text in sentences if not is_blank(text)], heading)

    def start_code(self) -> None:
        """Code belongs to the paragraph before it."""
        self._waits = False

    def end_paragraph(self) -> None:
        """End the block, unless a list or code follows that it introduces."""
        if len(self._parts) == 1 and not self._parts[0].depth:
            self._waits = True
        else:
            self.end_block()

    def end_block(self) -> None:
        parts, self._parts, self._waits = self._parts, [], False
        # A table of contents only repeats the headings, and would take the place of what is under them.
        if parts and not (len(parts) >= _FEWEST_CONTENTS and all(part.is_link for part in parts)):
            for group in _by_item(parts):
                self._emit(group)

    def _emit(self, parts: list[_Part], innermost: str = "") -> None:
        if parts:
            headings = [heading.name for heading in self._headings] + [innermost] * (not is_blank(innermost))
            texts, lines = tuple(part.text for part in parts), tuple(part.line for part in parts)
            self._blocks.append(Block(texts, lines, tuple(headings), is_titled=bool(self._headings)))
            for heading in self._headings:
                heading.said = True

    def heading(self, text: str, line: int, level: int, scope: int = 0) -> None:
        """Start a section. One in a quote or a list's item has that element's depth as its `scope`."""
        self.end_block()
        self.end_sections(scope, level)
        text, crowded = single_spaced(text), len(self._headings) == _MOST_HEADINGS
        if own_block := crowded or len(text) > NAME_CHARS:
            self.add(text, line)
            self.end_block()
        if not crowded and not is_blank(text):
            self._headings.append(_Heading(scope, level, text, self._name(text), line, said=own_block))

    def _name(self, text: str) -> str:
        """A section's number goes last. At a title's start, it is taken for the answer to "how large"."""
        found = _SECTION.match(text)
        if not (found and (found[3] or found[4] or int(found[2]) == self._chapter + 1)):
            return shorten(text)
        self._chapter = int(found[2])
        return f"{shorten(text[found.end() :])} (\xa7{found[1]})"

    def end_sections(self, scope: int = 0, level: int = 0) -> None:
        """End those of this scope from this level on, and those of deeper scopes."""
        while self._headings and (self._headings[-1].scope, self._headings[-1].level) >= (scope, level):
            self.end_block()
            if not (heading := self._headings.pop()).said:
                self._add_bare(heading)

    def _add_bare(self, heading: _Heading) -> None:
        """Those in a row are one block, so that they take one place among a search's results."""
        self._emit([_Part(heading.text, heading.line)])
        last, before = self._blocks[-1], self._blocks[-2] if len(self._blocks) > 1 else None
        if before is not None and before is self._bare and before.headings == last.headings:
            merged = Block(
                before.parts + last.parts, before.lines + last.lines, last.headings, is_titled=last.is_titled
            )
            self._blocks[-2:] = [merged]
        self._bare = self._blocks[-1] if len(self._blocks[-1].parts) < _MOST_BARE else None

    def take(self) -> Iterator[Block]:
        """The blocks that have ended since the last call."""
        waiting = [block for block in self._blocks[-1:] if block is self._bare]
        blocks, self._blocks = self._blocks[: len(self._blocks) - len(waiting)], waiting
        return iter(blocks)

    def finish(self) -> Iterator[Block]:
        self.end_block()
        self.end_sections()
        self._bare = None
        return self.take()
