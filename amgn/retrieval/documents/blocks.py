"""Blocks of plain text under their headings: what every format is read into."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from amgn.errors import UserError
from amgn.text.spaces import is_blank

MAX_DEPTH = 500  # Of elements in HTML and Markdown, and of arrays and objects in JSON.
NAME_CHARS = 100  # A heading or a column's name is repeated for all that is under it, so it is kept short.

_MOST_HEADINGS = 12
# A long list or table is handed on in blocks of this many, so that it is never held twice.
_MOST_PARTS = 1_000


class Record(NamedTuple):
    """What a corpus says of one of its texts."""

    title: str  # As it is spelt there.
    id: str | None
    is_split: bool  # Whether the parts are its own sentences, whose numbers supporting facts must keep.
    stands_alone: bool = True  # Whether it is like an encyclopedia's entry, and not like a table's row.


@dataclass(frozen=True)
class Block:
    parts: tuple[str, ...]  # A paragraph, or a list's items, or a table's rows. No sentence spans two.
    lines: tuple[int | None, ...]  # Where each part starts, in a format that has lines.
    headings: tuple[str, ...] = ()  # Outermost first.
    page: int | None = None
    member: str = ""  # The file that holds it, within an archive.
    record: Record | None = None


def too_deep(line: int) -> UserError:
    return UserError(f"line {line} is nested past the limit of {MAX_DEPTH} levels")


def single_spaced(text: str) -> str:
    return " ".join(text.split())


def shorten(name: str) -> str:
    """At most `NAME_CHARS` characters, and whole words if there is a space to cut at."""
    return name if len(name) <= NAME_CHARS else name[: NAME_CHARS + 1].rsplit(" ", 1)[0][:NAME_CHARS]


@dataclass
class _Heading:
    scope: int
    level: int
    text: str
    line: int
    said: bool = False  # Whether a block has it as a heading.


class Outline:
    """Gathers a document's parts into blocks, each under every heading above it.

    A heading that has nothing under it, or is too long for a title, is also a block of its own.
    """

    def __init__(self) -> None:
        self._headings: list[_Heading] = []
        self._parts: list[str] = []
        self._lines: list[int] = []
        self._blocks: list[Block] = []

    def add(self, text: str, line: int) -> None:
        """One more part of the current block."""
        if not is_blank(text):
            self._parts.append(single_spaced(text))
            self._lines.append(line)
            if len(self._parts) == _MOST_PARTS:
                self.end_block()

    def end_block(self) -> None:
        if self._parts:
            headings = tuple(shorten(heading.text) for heading in self._headings)
            self._blocks.append(Block(tuple(self._parts), tuple(self._lines), headings))
            self._parts, self._lines = [], []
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
            self._headings.append(_Heading(scope, level, text, line, said=own_block))

    def end_sections(self, scope: int = 0, level: int = 0) -> None:
        """End those of this scope from this level on, and those of deeper scopes."""
        while self._headings and (self._headings[-1].scope, self._headings[-1].level) >= (scope, level):
            self.end_block()
            if not (heading := self._headings.pop()).said:
                self.add(heading.text, heading.line)
                self.end_block()

    def take(self) -> Iterator[Block]:
        """The blocks that have ended since the last call."""
        blocks, self._blocks = self._blocks, []
        return iter(blocks)

    def finish(self) -> Iterator[Block]:
        self.end_block()
        self.end_sections()
        return self.take()
