"""When two mentions name the same thing."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from amgn.text.words import TERM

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
