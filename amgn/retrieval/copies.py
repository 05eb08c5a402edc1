"""Choosing among identical passages of several files, which would crowd out a second hop."""

from collections.abc import Sequence
from functools import cache

from amgn.retrieval.passages import Passage
from amgn.retrieval.titles import words

_MOST_NAMED = 10


def without_copies(question: str, passages: Sequence[Passage]) -> list[Passage]:
    """The first of each. A copy stays if the question or another passage names what tells it apart."""
    firsts: dict[tuple[tuple[str, ...], str], Passage] = {}
    pairs = [(passage, firsts.setdefault((passage.headings, passage.body), passage)) for passage in passages]
    said = set(words(" ".join([question, *(body for _, body in firsts)])))
    names = cache(lambda places: said.intersection(words(" ".join(places))))
    named = dict.fromkeys(copy for copy, first in pairs if names(copy.places) - names(first.places))
    kept = list(named)[:_MOST_NAMED]
    # The quote should be of the file that was asked about.
    asked = set(words(question))
    outdone = {firsts[copy.headings, copy.body] for copy in kept if names(copy.places) & asked}
    return [*(first for first in firsts.values() if first not in outdone or names(first.places)), *kept]
