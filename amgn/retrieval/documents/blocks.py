"""Blocks of plain text under their headings: what every format is read into."""

from dataclasses import dataclass
from typing import NamedTuple

from amgn.errors import UserError

MAX_DEPTH = 500  # Of elements in HTML and Markdown, and of arrays and objects in JSON.
NAME_CHARS = 100  # A heading or a column's name is repeated for all that is under it, so it is kept short.


class Record(NamedTuple):
    """What a corpus says of one of its texts."""

    title: str  # As it is spelt there.
    id: str | None
    is_split: bool  # Whether the parts are its own sentences, whose numbers supporting facts must keep.
    stands_alone: bool = True  # Whether it is like an encyclopedia's entry, and not like a table's row.


@dataclass(frozen=True)
class Block:
    # A paragraph, or a list's items, or a row's cells. No sentence spans two. A scanned page has none.
    parts: tuple[str, ...]
    lines: tuple[int | None, ...]  # Where each part starts, in a format that has lines.
    headings: tuple[str, ...] = ()  # Outermost first.
    page: int | None = None
    member: str = ""  # The file that holds it, within an archive.
    record: Record | None = None
    is_titled: bool = True  # False if any heading is only a column's name, which comes after the file's.


def too_deep(line: int) -> UserError:
    return UserError(f"line {line} is nested past the limit of {MAX_DEPTH} levels")


def single_spaced(text: str) -> str:
    return " ".join(text.split())


def shorten(name: str) -> str:
    """At most `NAME_CHARS` characters, and whole words if there is a space to cut at."""
    return name if len(name) <= NAME_CHARS else name[: NAME_CHARS + 1].rsplit(" ", 1)[0][:NAME_CHARS]
