"""Markdown -> blocks, by way of HTML, so that HTML inside it is read as a browser would."""

import re
from collections.abc import Iterator
from html import escape
from typing import Any

import pyromark

from amgn.retrieval.documents.blocks import MAX_DEPTH, Block, too_deep
from amgn.retrieval.documents.html import STRUCK, UNSHOWN, read_markup
from amgn.retrieval.documents.outline import Outline

_FRONT_MATTER = re.compile(
    r"---[ \t]*\n(?=[\w-]+:)((?:(?:[\w-]+:|[ \t#]|- ).*\n|\n)++)(?:---|\.\.\.)[ \t]*$", re.MULTILINE
)
_FIELD = re.compile(r"^([\w-]+):(.*(?:\n(?:[ \t]|- ).*)*)", re.MULTILINE)
# The parser's time grows with depth times lines, so a line that opens too many levels is refused first.
_DEEP_LINE = re.compile(
    rf"^(?![-* \t]*+$)(?:[ \t]*+(?:>|(?:[-+*]|[0-9]{{1,9}}[.)])[ \t]|\[\^[^]\n]{{1,99}}\]:)){{{MAX_DEPTH}}}",
    re.MULTILINE,
)
_TABLE_RULE = re.compile(r"^[-:|> \t]++$", re.MULTILINE)
_MDX_COMMENT = re.compile(r"\{/\*(?:(?!\{/\*).)*?\*/\}", re.DOTALL)
_TAG_NAME = re.compile(r"</?([\w-]*)")

_OPTIONS = pyromark.Options.ENABLE_STRIKETHROUGH | pyromark.Options.ENABLE_FOOTNOTES
_TAGS = {
    "Paragraph": "p",
    "BlockQuote": "blockquote",
    "CodeBlock": "pre",
    "Item": "li",
    "FootnoteDefinition": "aside",
    "Table": "table",
    "TableHead": "tr",
    "TableRow": "tr",
}
# One of these in running text would swallow the rest of the document, were it not closed.
_SWALLOWING = UNSHOWN | STRUCK | {"title", "textarea", "xmp", "plaintext"}


def _options(text: str) -> pyromark.Options:
    """The parser pads each row to its header's width. Tables that would be mostly padding stay as text."""
    cells = sum(
        max((rule.count("|") for rule in _TABLE_RULE.findall(run)), default=0) * run.count("\n")
        for run in text.split("\n\n")
        if "|" in run
    )
    return _OPTIONS | pyromark.Options.ENABLE_TABLES if cells <= len(text) + 10_000 else _OPTIONS


class _Writer:
    """Turns the parser's events into HTML that has only what affects the text."""

    def __init__(self, source: bytes) -> None:
        self.html: list[str] = []
        self._source = source
        self._cell, self._cell_end = "td", 0
        self._unclosed: list[int] = []  # Where `html` has the swallowing tags that are open.

    def inline_tag(self, html: str) -> None:
        name = _tag_name(html)
        if name in _SWALLOWING and not html.startswith("</"):
            self._unclosed.append(len(self.html))
        elif self._unclosed and name == _tag_name(self.html[self._unclosed[-1]]) != "plaintext":
            self._unclosed.pop()
        self.html.append(html)

    def settle(self) -> None:
        """At the edge of a block. A swallowing tag that is still open was text, as in "the <script> tag"."""
        while self._unclosed:
            at = self._unclosed.pop()
            self.html[at] = escape(self.html[at])

    def start(self, name: str, detail: Any) -> None:
        if name == "Heading":
            self.html.append(f"<{detail['level']}>")
        elif name == "List":
            self.html.append("<ul>" if detail is None else f"<ol start={detail}>")
        elif name == "TableCell":
            self.html.append(f"<{self._cell}>")
        elif name in _TAGS:
            self._cell = "th" if name == "TableHead" else "td"
            # The fence takes a line.
            self.html.append("<pre>\n" if name == "CodeBlock" and "Fenced" in detail else f"<{_TAGS[name]}>")

    def end(self, name: str, detail: Any, end: int) -> None:
        if name == "Heading":
            self.html.append(f"</{detail}>")
        elif name == "List":
            self.html.append("</ol>" if detail else "</ul>")
        elif name == "TableCell":
            self.html.append(f"</{self._cell}>")
            self._cell_end = end
        elif name == "TableRow":
            # The parser drops the cells that have no column.
            extra = self._source[self._cell_end : end].decode().strip().strip("|")
            self.html += (f"<td>{escape(cell)}</td>" for cell in extra.split("|") if cell)
            self.html.append("</tr>")
        elif name in _TAGS:
            self.html.append(f"</{_TAGS[name]}>")

    def take(self) -> str:
        html, self.html = "".join(self.html), []
        return html


def _tag_name(html: str) -> str:
    return found[1].lower() if (found := _TAG_NAME.match(html)) else ""


def _named(event: Any) -> tuple[str, Any]:
    """The parser gives a name alone, or {name: detail}."""
    return (event, None) if isinstance(event, str) else event.popitem()


def _as_html(text: str) -> Iterator[tuple[str, int]]:
    """In pieces, each with the line that it starts on."""
    source = text.encode()
    writer, line, counted = _Writer(source), 1, 0
    for event, span in pyromark.events_with_range(text, options=_options(text), merge_text=True):
        kind, content = _named(event)
        name, detail = _named(content) if kind in ("Start", "End") else (kind, None)
        if name in ("Text", "Code"):
            writer.html.append(escape(content))
        elif name == "InlineHtml":
            writer.inline_tag(content)
        elif name in ("SoftBreak", "HardBreak", "Image"):
            writer.html.append(" ")
        elif name == "Strikethrough":  # One tilde is as often "about", or a range.
            tag = "<del>" if kind == "Start" else "</del>"
            writer.html.append(tag if source.startswith(b"~~", span["start"]) else "~")
        elif name == "Link":
            inward = kind == "Start" and source.find(b"](#", span["start"], span["end"]) > 0
            writer.html.append("</a>" if kind == "End" else '<a href="#">' if inward else "<a>")
        elif name not in ("Emphasis", "Strong", "FootnoteReference"):
            writer.settle()
            if kind == "End":
                writer.end(name, detail, span["end"])
                continue
            if newlines := source.count(b"\n", counted, span["start"]):
                yield writer.take(), line
                line, counted = line + newlines, span["start"]
            counted = max(counted, span["start"])
            if kind == "Start":
                writer.start(name, detail)
            else:
                writer.html.append(content if kind == "Html" else "<hr>")
    yield writer.take(), line


def mdx_blocks(text: str) -> Iterator[Block]:
    """Markdown whose comments are JavaScript's."""
    return markdown_blocks(_MDX_COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text))


def markdown_blocks(text: str) -> Iterator[Block]:
    """The front matter's title is the outermost heading, and its other fields are a block."""
    if deep := _DEEP_LINE.search(text):
        raise too_deep(text.count("\n", 0, deep.start()) + 1)
    outline = Outline()
    if front := _FRONT_MATTER.match(text):
        fields = [(name, value.strip(" \t\n\"'")) for name, value in _FIELD.findall(front[1])]
        titles = [value for name, value in fields if name == "title"]
        outline.heading(" ".join(titles), 1, 0)
        for name, value in fields:
            outline.add(f"{name}: {value}" if value and name != "title" else "", 1)
        outline.end_block()
        text = "\n" * front[0].count("\n") + text[front.end() :]
    return read_markup(_as_html(text), outline)
