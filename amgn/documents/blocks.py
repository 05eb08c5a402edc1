"""Text or Markdown -> blocks of plain text, each with its headings and its line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

_FRONT_MATTER = re.compile(r"\A---[ \t]*\n(?=[\w-]+:)(.*?)\n(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_TITLE = re.compile(r"^title:(.*)$", re.MULTILINE)
_NEVER_WRAPPED = 200  # No editor wraps this wide, so such a file has one paragraph a line.


@dataclass(frozen=True)
class Block:
    parts: tuple[str, ...]  # A paragraph, or a list's items, or a table's rows. No sentence spans two.
    line: int
    headings: tuple[str, ...] = ()  # Outermost first.


def text_blocks(text: str) -> Iterator[Block]:
    for filled, run in groupby(enumerate(text.split("\n"), 1), key=lambda item: bool(item[1].strip())):
        if filled:
            lines = list(run)
            if any(len(line) > _NEVER_WRAPPED for _, line in lines):
                yield from (Block((line,), number) for number, line in lines)
            else:
                yield Block((" ".join(line for _, line in lines),), lines[0][0])


def _plain(inline: Token) -> str:
    """The words that a reader would see: no marks, link targets or tags."""
    return "".join(
        _plain(token) if token.children else " " if token.type.endswith("break") else token.content
        for token in inline.children or ()
        if token.type != "html_inline"
    )


def _rows(tokens: list[Token]) -> list[str]:
    """A table's rows, with each cell under its column's name."""
    rows: list[list[str]] = []
    for token in tokens:
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            rows[-1].append(_plain(token))
    return [
        "; ".join(
            f"{name}: {cell}" if name else cell for name, cell in zip(rows[0], row, strict=True) if cell
        )
        for row in rows[1:]
    ]


def _parts(tokens: list[Token]) -> Iterator[str]:
    if tokens[0].type == "table_open":
        yield from _rows(tokens)
        return
    for token in tokens:
        if token.type == "inline":
            yield _plain(token)
        elif token.type == "html_block":
            yield Markup(token.content).striptags()
        else:
            yield from token.content.split("\n")


def _top_level(tokens: list[Token]) -> Iterator[list[Token]]:
    start = 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting < 1:
            yield tokens[start:end]
            start = end


def markdown_blocks(text: str) -> Iterator[Block]:
    headings: dict[str, str] = {}
    if front := _FRONT_MATTER.match(text):
        if title := _TITLE.search(front[1]):
            headings["h0"] = title[1].strip(" \t\"'")
        text = "\n" * front[0].count("\n") + text[front.end() :]
    for tokens in _top_level(MarkdownIt().enable(["table", "strikethrough"]).parse(text)):
        first, parts = tokens[0], tuple(part for part in _parts(tokens) if part.strip())
        if first.type == "heading_open":
            headings = {tag: name for tag, name in headings.items() if tag < first.tag}
            headings[first.tag] = " ".join(parts)
        elif parts and first.map:
            yield Block(parts, first.map[0] + 1, tuple(filter(None, headings.values())))
