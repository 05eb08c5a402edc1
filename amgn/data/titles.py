"""Finding a paragraph's title in text that spells it a little differently."""

import re
from collections.abc import Iterable

from amgn.data.example import Example, subject
from amgn.graph.mentions import Span

_WORD = re.compile(r"\w+")
_FILLERS = frozenset({"a", "an", "the", "of", "and", "in"})
_LONGEST_NAME = 12  # Words; it keeps the search linear in the text.
_FOUND = 0.7  # Two words of three pass, and one of two does not.
_MEANT = 0.6  # Text that is known to be a name may be a lone surname.


def _words(text: str) -> set[str]:
    words = set(_WORD.findall(text.casefold()))
    return words - _FILLERS or words


def _names(title: str) -> list[set[str]]:
    """A title such as "Waco, Texas" is also called "Waco"."""
    return [_words(name) for name in dict.fromkeys([subject(title), subject(title).partition(", ")[0]])]


def _overlap(left: set[str], right: set[str]) -> float:
    return 2 * len(left & right) / max(len(left) + len(right), 1)


def find_title(title: str, text: str) -> Span | None:
    """The characters of the words that are most like the title, if any are close."""
    words = [(match[0].casefold(), *match.span()) for match in _WORD.finditer(text)]
    best, found = (_FOUND, 0, False), None
    for name in _names(title):
        for i, (first, start, _) in enumerate(words):
            seen: set[str] = set()
            for word, _, end in words[i : i + min(2 * len(name) + 1, _LONGEST_NAME)] if first in name else ():
                seen |= {word} if word in name or word not in _FILLERS else set()
                merit = _overlap(name, seen), len(seen), text[start:end] in title
                if word in name and merit > best:
                    best, found = merit, (start, end)
    return found


def paragraph_named(name: str, example: Example, among: Iterable[int]) -> int | None:
    """The first of those whose title is most like `name`, if any is close."""
    words = _words(name)
    likeness = {
        index: max(_overlap(words, title) for title in _names(example.paragraphs[index].display_title))
        for index in among
    }
    return max((i for i in likeness if likeness[i] >= _MEANT), key=likeness.__getitem__, default=None)


def named_pair(example: Example, pair: Iterable[int]) -> list[tuple[Span, int]]:
    """Where the question names each of two paragraphs, in its order. Empty unless it names both, apart."""
    spans = ((find_title(example.paragraphs[i].display_title, example.question), i) for i in pair)
    named = sorted((span, index) for span, index in spans if span)
    return named if len(named) == 2 and named[0][0][1] <= named[1][0][0] else []
