"""When two mentions name the same thing, and finding a title in text that spells it a little differently."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from amgn.text.words import TERM, Span

_ARTICLES = frozenset({"a", "an", "the"})
_POSSESSIVE = re.compile("['\u2019]s$")


def _words(mention: str) -> tuple[str, ...]:
    words = TERM.findall(_POSSESSIVE.sub("", mention.casefold()))
    return tuple(word for word in words if word not in _ARTICLES) or (mention.casefold(),)


def _could_be_a_person(words: tuple[str, ...]) -> bool:
    return 2 <= len(words) <= 4 and all(word.isalpha() and word != "of" for word in words)


def same_name(left: Sequence[str], right: Sequence[str]) -> np.ndarray:
    """Which mentions name the same thing, as (len(left), len(right)) bool.

    Two do if they are equal but for case, articles and punctuation, or if one is the other's surname.
    """
    exact, by_surname = defaultdict(list), defaultdict(list)
    for j, words in enumerate(map(_words, right)):
        exact[words].append(j)
        if _could_be_a_person(words):
            by_surname[words[-1:]].append(j)
    same = np.zeros((len(left), len(right)), dtype=bool)
    for i, words in enumerate(map(_words, left)):
        surnames = exact[words[-1:]] if _could_be_a_person(words) else []
        for j in exact[words] + by_surname[words] + surnames:
            same[i, j] = True
    return same


_QUALIFIER = re.compile(r"\s\([^()]*\)$")
_FILLERS = frozenset({"a", "an", "the", "of", "and", "in"})
_LONGEST_NAME = 12  # Words; it keeps the search linear in the text.
_FOUND = 0.7  # Two words of three pass, and one of two does not.


def subject(title: str) -> str:
    """What running text would call "Titan (moon)"."""
    return _QUALIFIER.sub("", title)


def _word_set(text: str) -> set[str]:
    words = set(TERM.findall(text.casefold()))
    return words - _FILLERS or words


def _names(title: str) -> list[set[str]]:
    """A title such as "Waco, Texas" is also called "Waco"."""
    return [_word_set(name) for name in dict.fromkeys([subject(title), subject(title).partition(", ")[0]])]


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
    return max(_overlap(_word_set(name), words) for words in _names(title))
