"""Setting aside the passages that say the same kind of thing about something that was not asked.

Documents repeat one form for each product, office or row. Readers learn from questions whose answer is
seldom in the paragraph that the question names, so given two of one form they often answer from the wrong
one.
"""

import re
from collections.abc import Sequence
from itertools import zip_longest

from amgn.retrieval.passages import Passage
from amgn.retrieval.titles import words
from amgn.text.words import STOP_WORDS, WORD

_ALIKE = 1 / 3  # Of the longer one's words.
_FIELD = re.compile(r"(?:^|; )([^:;\n]{1,100}): ([^;\n]*)", re.MULTILINE)
_ARTICLES = frozenset({"a", "an", "the", "s"})
# Such a question is about what it does not name as well.
_CONTRAST = frozenset({"than", "other", "others", "another", "else", "same", "besides", "except", "unlike"})


def _terms(text: str, without: frozenset[str] | set[str] = _ARTICLES) -> frozenset[str]:
    return frozenset(word.removesuffix("s") or word for word in words(text) if word not in without)


class _Candidate:
    def __init__(self, passage: Passage, asked: frozenset[str]) -> None:
        self.names = passage.names
        self.stands_alone = passage.stands_alone
        self.section = passage.headings[-1]
        self.body = _terms(passage.body, STOP_WORDS)
        fields = _FIELD.findall(passage.body)
        self.columns = {name for name, _ in fields} if len(fields) > 1 else set()
        # What the text itself names: a row's values, or else its numbers and capitalised words.
        capitalised = (_terms(word, STOP_WORDS) for word in WORD.findall(passage.body) if not word.islower())
        self.values = (
            [_terms(value) for _, value in fields] if self.columns else list(filter(None, capitalised))
        )
        self.titled = _terms(" ".join(self.names))
        self.named = asked & self.titled.union(*self.values)
        self.matched = self.named | (asked & self.body)
        # What a first hop would find here. In a table, that is only the rows that the question names.
        rows = [_terms(row) for row in passage.body.split("\n") if self.columns]
        rows = [row for row in rows if row & (self.named - self.titled)]
        self.leads = self.body.intersection(frozenset().union(*rows) or self.body) - asked

    def displaces(self, other: "_Candidate") -> bool:
        """Whether both have one form, and this has all of the question that the other has, and more."""
        if other.stands_alone or not self.matched > other.matched:
            return False
        if self.section == other.section and self.names != other.names:
            return True
        alike = len(self.body & other.body) >= _ALIKE * max(len(self.body), len(other.body))
        return bool(self.named - other.matched) and (alike or len(self.columns & other.columns) > 1)

    def keys(self, rival: "_Candidate") -> list[frozenset[str]]:
        """The names by which a first hop would lead here, and not to the rival."""
        first = next((own for own, its in zip_longest(self.values, rival.values) if own != its), None)
        return [key for key in (first, *(_terms(name) - rival.titled for name in self.names)) if key]


def without_rivals(question: str, passages: Sequence[Passage]) -> list[int]:
    """The positions of those that no other displaces, or that one which the question names leads to."""
    if _CONTRAST.intersection(words(question)) or all(passage.stands_alone for passage in passages):
        return list(range(len(passages)))
    asked = _terms(question)
    candidates = [_Candidate(passage, asked) for passage in passages]
    rivals = [
        max((c for c in candidates if c.displaces(own)), key=lambda c: len(c.matched), default=None)
        for own in candidates
    ]
    hops = [own.leads for own, rival in zip(candidates, rivals, strict=True) if own.named and not rival]
    return [
        position
        for position, (own, rival) in enumerate(zip(candidates, rivals, strict=True))
        if not rival or any(key <= hop for key in own.keys(rival) for hop in hops)
    ]
