"""Locating a gold answer, which the data gives only as text."""

import re
from collections.abc import Iterator, Sequence

from amgn.data.example import Example, Labels
from amgn.features.alignment import TokenAlignment
from amgn.features.features import ANSWER_TYPES, NO_SPAN
from amgn.text.spaces import plain_spaces


def occurrences(answer: str, text: str) -> Iterator[tuple[int, int, bool, bool]]:
    """Yield (start, end, is a whole word, has the same case). White space may differ."""
    words = answer.split()
    if not words:
        return
    for match in re.finditer(r"\s*".join(map(re.escape, words)), plain_spaces(text), re.IGNORECASE):
        start, end = match.span()
        inside = text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum()
        yield start, end, not inside, match[0].split() == words


def answer_paragraphs(example: Example) -> list[int]:
    """The paragraphs that training takes the answer from.

    They are the gold ones or, with no supporting facts, those that hold the answer's text: as whole words if
    any does. Nothing tells them for such a question whose answer is yes or no, so it gets all its paragraphs.
    """
    labels = example.labels
    if not labels or labels.facts:
        return example.gold()
    if labels.answer.strip().lower() in ANSWER_TYPES[1:]:
        return example.readable()
    found = {
        (index, whole)
        for index in example.readable()
        for answer in (labels.answer, *labels.aliases)
        for _, _, whole, _ in occurrences(answer, example.paragraphs[index].layout()[0])
    }
    return sorted({index for index, whole in found if whole} or {index for index, _ in found})


def training_paragraphs(example: Example, selected: Sequence[int], top_k: int) -> list[int]:
    """What a reader trains on: the paragraphs that are needed, then the selector's best others up to `top_k`.

    With no supporting facts, one that holds the answer is needed: the best of those selected, if any is.
    """
    needed = answer_paragraphs(example)
    if not example.has_facts:
        needed = ([index for index in selected if index in needed] or needed)[:1]
    return needed + [index for index in selected if index not in needed][: max(top_k - len(needed), 0)]


def locate_answer(labels: Labels, gold: Sequence[TokenAlignment]) -> list[int]:
    """Its type, first and last token. Only `gold` is searched: a match in a distractor is a coincidence."""
    if (word := labels.answer.strip().lower()) in ANSWER_TYPES[1:]:
        return [ANSWER_TYPES.index(word), NO_SPAN, NO_SPAN]
    candidates = []
    for alignment in gold:
        supporting = [span for s, span in alignment.sentences.items() if alignment.cite(s) in labels.facts]
        for answer in (labels.answer, *labels.aliases):
            for start, end, whole, same_case in occurrences(answer, alignment.text):
                if alignment.holds(start, end):
                    tokens = alignment.tokens(start, end)
                    supported = any(a < end and start < b for a, b in supporting)
                    merit = whole, answer == labels.answer, supported, same_case
                    candidates.append((merit, [0, tokens[0], tokens[-1]]))
    return max(candidates, key=lambda c: c[0])[1] if candidates else [0, NO_SPAN, NO_SPAN]
