"""One question with its paragraphs."""

import html
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from amgn.errors import UserError
from amgn.text.words import is_blank

# Whose rules a question is answered and scored by.
Convention = Literal["hotpotqa", "2wiki", "musique", "squad", "longbench"]
# A title as the file spells it and a sentence's index; in MuSiQue, a paragraph's number.
Fact = tuple[str, int] | int

MAX_ENTITY_DIGITS = 100

_ENDLESS_ENTITY = re.compile(
    rf"&#(?:[0-9]{{{MAX_ENTITY_DIGITS + 1}}}|[xX][0-9a-fA-F]{{{MAX_ENTITY_DIGITS + 1}}})"
)


def may_lack_answers(convention: Convention) -> bool:
    """Whether "not found" can be right for such a data set. Its layout decides, and never its labels."""
    return convention == "squad"


@dataclass(frozen=True)
class Paragraph:
    """A title and its sentences. Quotes from it carry its `file`, `line`, `page` and `id`."""

    title: str
    sentences: tuple[str, ...]
    number: int | None = None  # MuSiQue cites this, because its titles repeat.
    file: str | None = None  # Where a user's document has it.
    line: int | None = None
    page: int | None = None  # Of a PDF, from 1.
    id: str | None = None  # Its record's, in a corpus.
    # Its record's title as the corpus spells it, and the index there of its first sentence.
    cited_as: tuple[str, int] | None = None

    def __post_init__(self) -> None:
        if not (self.file or self.cited_as) and _ENDLESS_ENTITY.search(self.title):
            raise UserError(
                f"the title {self.title!r:.40} has an entity over the limit of {MAX_ENTITY_DIGITS} digits"
            )

    @cached_property
    def display_title(self) -> str:
        """Data sets' titles hold HTML entities. A document's title is already as its reader sees it."""
        return (self.title if self.file or self.cited_as else html.unescape(self.title)).strip()

    @property
    def is_blank(self) -> bool:
        return all(map(is_blank, self.sentences))

    def cite(self, sentence: int) -> Fact:
        title, first = self.cited_as or (self.title, 0)
        return (title, first + sentence) if self.number is None else self.number

    def layout(self) -> tuple[str, dict[int, tuple[int, int]]]:
        """The text "title: sentences", and the character span of each non-blank sentence by its index."""
        return self._layout

    @cached_property
    def _layout(self) -> tuple[str, dict[int, tuple[int, int]]]:
        text = f"{self.display_title}:" if self.display_title else ""
        spans = {}
        for index, sentence in enumerate(self.sentences):
            if not is_blank(sentence):
                text += " " if text else ""
                spans[index] = (len(text), len(text) + len(sentence.strip()))
                text += sentence.strip()
        return text, spans


@dataclass(frozen=True)
class Labels:
    answer: str
    facts: tuple[Fact, ...]  # Empty if the record has none. It then trains and scores the answer alone.
    type: str | None = None
    aliases: tuple[str, ...] = ()  # Other right answers.
    convention: Convention = "hotpotqa"
    occurrence: int | None = None  # How often the answer's text comes before its own place, if that is given.

    @property
    def is_unanswerable(self) -> bool:
        """Whether they say that the paragraphs hold no answer, as SQuAD 2.0's can."""
        return self.convention == "squad" and not self.answer


def _paragraph_of(fact: Fact) -> str | int:
    return fact if isinstance(fact, int) else fact[0]


@dataclass(frozen=True)
class Example:
    id: str
    question: str
    paragraphs: tuple[Paragraph, ...]
    labels: Labels | None = None
    convention: Convention = "hotpotqa"
    retrieved: bool = False  # Whether a search found the paragraphs, so that those needed may be missing.
    # A (3, P, P) array of what a search knows of each pair of paragraphs, as `search_clues` gives it.
    clues: Any = field(default=None, compare=False, repr=False)
    # Finds more paragraphs where these were found, by a name that may be their title.
    look_up: Callable[[str], Sequence[Paragraph]] | None = field(default=None, compare=False, repr=False)

    def readable(self) -> list[int]:
        """Indices of the paragraphs that hold a sentence."""
        return [i for i, paragraph in enumerate(self.paragraphs) if not paragraph.is_blank]

    def distinct(self, indices: Iterable[int]) -> list[int]:
        """`indices`, less those whose paragraph is a copy of an earlier one."""
        first: dict[str, int] = {}
        for index in indices:
            first.setdefault(self.paragraphs[index].layout()[0], index)
        return list(first.values())

    @property
    def has_facts(self) -> bool:
        """Whether the labels say which paragraphs and sentences are needed."""
        return bool(self.labels and self.labels.facts)

    def _needed(self) -> set[str | int]:
        return set(map(_paragraph_of, self.labels.facts if self.labels else ()))

    def gold(self) -> list[int]:
        """Indices of the readable paragraphs that a supporting fact names."""
        needed = self._needed()
        return [i for i in self.readable() if _paragraph_of(self.paragraphs[i].cite(0)) in needed]

    def distractors(self) -> list[int]:
        """Indices of the readable paragraphs that are known not to be needed: none, without facts."""
        gold = set(self.gold())
        return [i for i in self.readable() if i not in gold] if self.has_facts else []

    def is_covered_by(self, indices: Iterable[int]) -> bool:
        """Whether these paragraphs include every one that a supporting fact names."""
        return self._needed() <= {_paragraph_of(self.paragraphs[i].cite(0)) for i in indices}


@dataclass(frozen=True)
class Selection:
    paragraphs: list[int]  # Indices into the example's, best first.
    # The probability that two of them are the pair needed, from a selector that scores pairs.
    pairs: dict[frozenset[int], float] = field(default_factory=dict)

    def around(self, cited: Collection[int]) -> "Selection":
        """Only the paragraphs `cited`, and the likeliest of the pairs that have most of them."""
        pair = max(self.pairs, key=lambda p: (len(p.intersection(cited)), self.pairs[p]), default=frozenset())
        kept = pair.union(cited)
        pairs = {pair: probability for pair, probability in self.pairs.items() if pair <= kept}
        return Selection([index for index in self.paragraphs if index in kept], pairs)
