"""Plain text -> blocks."""

import re
from collections.abc import Iterator
from io import StringIO
from itertools import groupby

from amgn.retrieval.documents.blocks import Block
from amgn.retrieval.documents.outline import Outline

_NEVER_WRAPPED = 200  # No editor wraps this wide, so such a file has one paragraph a line.
_UNDERLINE = re.compile(r"([-=~])\1{2,}\s*")


def text_blocks(text: str) -> Iterator[Block]:
    """Blank lines end paragraphs. A first line that is underlined is a heading."""
    outline, levels = Outline(), dict[str, int]()
    for filled, run in groupby(enumerate(StringIO(text), 1), key=lambda item: not item[1].isspace()):
        lines = list(run) if filled else []
        overlined = bool(lines and _UNDERLINE.fullmatch(lines[0][1]))
        if len(lines) > overlined + 1 and (underline := _UNDERLINE.fullmatch(lines[overlined + 1][1])):
            # As in reStructuredText, each new style of line is one level further in.
            level = levels.setdefault(underline[1] * (1 + overlined), len(levels) + 1)
            outline.heading(lines[overlined][1], lines[overlined][0], level)
            lines = lines[overlined + 2 :]
        if lines and all(len(line) <= _NEVER_WRAPPED for _, line in lines):
            lines = [(lines[0][0], "".join(line for _, line in lines))]
        for number, paragraph in lines:
            outline.add(paragraph, number)
            outline.end_block()
        yield from outline.take()
    yield from outline.finish()
