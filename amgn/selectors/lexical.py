"""Lexical features: signs that two paragraphs belong together in answering a question.

They read whole paragraphs, where the selector's encoder sees only the start of each.
"""

from collections.abc import Sequence, Set
from itertools import pairwise

from amgn.data.example import Paragraph
from amgn.text.names import subject
from amgn.text.words import STOP_WORDS, TERM

OWN_FEATURES = 7
LINK_FEATURES = 16


class _Words:
    def __init__(self, text: str) -> None:
        spelt = TERM.findall(text)
        lower = [word.casefold() for word in spelt]
        self.count = len(lower)
        self.phrase = f" {' '.join(lower)} "
        self.content = set(lower) - STOP_WORDS
        self.names = {word.casefold() for word in spelt if not word.islower()} - STOP_WORDS
        self.pairs = set(pairwise(lower))

    def says(self, other: "_Words") -> bool:
        return other.count > 0 and other.phrase in self.phrase


def _part(whole: Set[object], found: Set[object]) -> float:
    return _ratio(len(whole & found), len(whole))


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def _percent(values: Sequence[float]) -> list[int]:
    return [round(100 * value) if value < 1 else 100 for value in values]


class _Page:
    def __init__(self, paragraph: Paragraph) -> None:
        self.title = _Words(paragraph.display_title)
        self.name = _Words(subject(paragraph.display_title))
        self.sentences = [_Words(sentence) for sentence in paragraph.sentences]
        self.body = _Words(" ".join(paragraph.sentences))
        self.content = self.title.content | self.body.content


class LexicalFeatures:
    """Each feature is a whole number from 0 to 100. None depends on any third paragraph."""

    def __init__(self, question: str, paragraphs: Sequence[Paragraph]) -> None:
        self._question = _Words(question)
        self._pages = [_Page(paragraph) for paragraph in paragraphs]
        self._links: dict[tuple[int, int], list[int]] = {}

    def own(self, index: int) -> list[int]:
        """How one paragraph matches the question."""
        question, page = self._question, self._pages[index]
        named = question.says(page.name)
        return _percent(
            [
                named,
                named * page.name.count / 5,
                _part(page.title.content, question.content),
                _part(question.content, page.content),
                _part(question.names, page.content),
                _part(question.pairs, page.body.pairs),
                max((_part(question.content, s.content) for s in page.sentences), default=0.0),
            ]
        )

    def link(self, first: int, second: int) -> list[int]:
        """How two paragraphs name each other, and cover the question between them."""
        if (first, second) not in self._links:
            a, b = self._pages[first], self._pages[second]
            there, back, both = map(_percent, (self._points(a, b), self._points(b, a), self._share(a, b)))
            self._links[first, second], self._links[second, first] = there + back + both, back + there + both
        return self._links[first, second]

    def _share(self, a: _Page, b: _Page) -> list[float]:
        asked, names, common = self._question.content, self._question.names, a.content & b.content
        return [
            _part(asked, (asked & a.content) | (asked & b.content)),
            _part(names, (names & a.content) | (names & b.content)),
            _part(asked, common),
            _part(a.name.content | b.name.content, a.name.content & b.name.content),
            _ratio(len(common), len(a.content) + len(b.content) - len(common)),
            len((a.body.names & b.body.names) - asked) / 10,
        ]

    def _points(self, source: _Page, target: _Page) -> list[float]:
        asked = self._question.content
        sentences = source.sentences if source.body.says(target.name) else ()
        naming = [sentence for sentence in sentences if sentence.says(target.name)]
        return [
            bool(naming),
            bool(naming) and not self._question.says(target.name) and not source.title.says(target.name),
            max((_part(asked, sentence.content) for sentence in naming), default=0.0),
            _part(target.name.content, source.body.content),
            _part(target.name.content - asked - source.title.content, source.body.content),
        ]
