"""What the rules read in a question's words: the form of its answer, and what it names and compares."""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Literal, NamedTuple

from amgn.data.example import Example
from amgn.text.names import find_title, likeness
from amgn.text.words import QUESTION_WORD, Span, stems

_MEANT = 0.6  # Text that is known to be a name may be a lone surname.

_WANTS_SPAN = re.compile(
    rf"{QUESTION_WORD}\b(?!.*[,.?] (?:is|are|was|were|do|does|did|has|have|can|will|should|must|may)\b)",
    re.IGNORECASE,
)
_WANTS_YES_OR_NO = re.compile(
    rf"(?:is|are|was|were|do|does|did|has|have|can|could|should|must)\b(?!.*\b(?:you|{QUESTION_WORD})\b)"
    r"(?:(?!.*\bor\b)|.*\b(?:both|either)\b)",
    re.IGNORECASE | re.DOTALL,
)
_JOINS = re.compile(r"\b(?:and|or|than)\b|&", re.IGNORECASE)
_SIDE_BY_SIDE = re.compile(r"\W+(and|or|than)\W+(?:the\W+)?", re.IGNORECASE)
_BOTH = re.compile(r"\s+both\b", re.IGNORECASE)
_ALIKE = re.compile(r"\b(?:both|same|in common)\b", re.IGNORECASE)
# With these, what is asked holds of the pair and not of each.
_MUTUAL = re.compile(
    r"\b(?:same|similar\w*|alike|different|equal\w*|shar(?:e[sd]?|ing)|in common|together|each other"
    r"|one|single|related)\b",
    re.IGNORECASE,
)
_SINGULAR = {"Are": "Is", "Were": "Was", "Do": "Does", "Have": "Has"}


def answer_form(question: str) -> Literal["span", "yes or no"] | None:
    """What "When is it shut?" and "Is it shut?" need. "When it rains, is it shut?" could take either."""
    return (
        "span" if _WANTS_SPAN.match(question) else "yes or no" if _WANTS_YES_OR_NO.match(question) else None
    )


def bears_on(question: str, text: str) -> bool:
    """Whether the text has a word of the question."""
    return not stems(question).isdisjoint(stems(text))


def paragraph_named(name: str, example: Example, among: Iterable[int]) -> int | None:
    """The first of those whose title is most like `name`, if any is close."""
    scores = {index: likeness(name, example.paragraphs[index].display_title) for index in among}
    return max((i for i in scores if scores[i] >= _MEANT), key=scores.__getitem__, default=None)


class Side(NamedTuple):
    """Where a question names a paragraph's subject."""

    span: Span
    paragraph: int


def named_pair(example: Example, pair: Iterable[int]) -> list[Side]:
    """Where the question names each of two paragraphs, in its order. Empty unless it names both."""
    spans = ((find_title(example.paragraphs[i].display_title, example.question), i) for i in pair)
    sides = sorted(Side(span, index) for span, index in spans if span)
    return sides if len(sides) == 2 and sides[0].span[1] <= sides[1].span[0] else []


def _between(question: str, sides: Sequence[Side]) -> str:
    return question[sides[0].span[1] : sides[1].span[0]]


def _joined_by(question: str, sides: Sequence[Side]) -> str:
    """The "and", "or" or "than" between them, if nothing else stands there."""
    found = _SIDE_BY_SIDE.fullmatch(_between(question, sides))
    return found[1].lower() if found else ""


def compared(example: Example, pair: Sequence[int], mentions: Iterable[Side], *, closed: bool) -> list[int]:
    """Two paragraphs in the question's order, if it compares their subjects.

    Args:
        example: The question.
        pair: The paragraphs.
        mentions: Where it names their entities. In a document, a paragraph's subject need not be its title.
        closed: Whether the answer is yes or no.
    """
    question = example.question
    if (sides := named_pair(example, pair)) and (closed or _JOINS.search(_between(question, sides))):
        return [side.paragraph for side in sides]
    for one, other in combinations(sorted(mentions), 2):
        if one.paragraph != other.paragraph and _joined_by(question, (one, other)) in ("or", "than"):
            return [one.paragraph, other.paragraph]
    return list(pair) if closed and _ALIKE.search(question) else []


def choices(example: Example, pair: Sequence[int]) -> dict[int, str]:
    """The question's words for each of two paragraphs, if it asks "A or B"."""
    sides, question = named_pair(example, pair), example.question
    if not sides or not re.search(r"\bor\b", _between(question, sides)):
        return {}
    return {index: question[slice(*span)] for span, index in sides}


def conjuncts(example: Example, cited: Sequence[int]) -> list[tuple[str, Sequence[int]]]:
    """The questions that must all get a yes, each with its paragraphs.

    "Are A and B both French?" is asked of A and of B, if those are the titles of the two paragraphs `cited`.
    Asked of both at once, a judge overlooks the one that fails. Any other question stays whole.
    """
    question = example.question
    if len(cited) == 2 and (sides := named_pair(example, cited)):
        before, after = question[: sides[0].span[0]], question[sides[1].span[1] :]
        rest = f"{before} {after}"
        if _joined_by(question, sides) in ("and", "or") and _BOTH.search(rest) and not _MUTUAL.search(rest):
            verb, space, before = _BOTH.sub("", before).partition(" ")
            before, after = _SINGULAR.get(verb, verb) + space + before, _BOTH.sub("", after)
            return [(before + question[slice(*span)] + after, [index]) for span, index in sides]
    return [(question, cited)]
