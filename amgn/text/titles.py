"""Titles: their subject, and finding one in text that spells it a little differently."""

import re

from amgn.text.words import TERM, Span

_QUALIFIER = re.compile(r"\s\([^()]*\)$")
_FILLERS = frozenset({"a", "an", "the", "of", "and", "in"})
_LONGEST_NAME = 12  # Words; it keeps the search linear in the text.
_FOUND = 0.7  # Two words of three pass, and one of two does not.


def subject(title: str) -> str:
    """What running text would call "Titan (moon)"."""
    return _QUALIFIER.sub("", title)


def _words(text: str) -> set[str]:
    words = set(TERM.findall(text.casefold()))
    return words - _FILLERS or words


def _names(title: str) -> list[set[str]]:
    """A title such as "Waco, Texas" is also called "Waco"."""
    return [_words(name) for name in dict.fromkeys([subject(title), subject(title).partition(", ")[0]])]


def _overlap(left: set[str], right: set[str]) -> float:
    return 2 * len(left & right) / max(len(left) + len(right), 1)


def find_title(title: str, text: str) -> Span | None:
    """The characters of the words that are most like the title, if any are close."""
    words = [(match[0].casefold(), *match.span()) for match in TERM.finditer(text)]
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


def likeness(name: str, title: str) -> float:
    """How far a name and a title share their words, from 0 to 1."""
    return max(_overlap(_words(name), words) for words in _names(title))
