"""A data set's paragraphs as one folder of Markdown, for `amgn ask`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from amgn.data.example import Example

_PER_FILE = 100
_MARKUP = re.compile(r"[\\`*_\[\]<>#&~|]")


def pool(examples: Iterable[Example]) -> list[tuple[str, str]]:
    """Every distinct (title, text), in alphabetical order, which says nothing of the questions."""
    paragraphs = (example.paragraphs[i] for example in examples for i in example.readable())
    return sorted({(p.display_title, " ".join(" ".join(p.sentences).split())) for p in paragraphs})


def write_markdown(paragraphs: Sequence[tuple[str, str]], folder: Path) -> None:
    for first in range(0, len(paragraphs), _PER_FILE):
        escaped = (
            [_MARKUP.sub(r"\\\g<0>", part) for part in p] for p in paragraphs[first : first + _PER_FILE]
        )
        text = "".join(f"# {title}\n\n{body}\n\n" for title, body in escaped)
        (folder / f"{first:07d}.md").write_text(text, encoding="utf-8")
