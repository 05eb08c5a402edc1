"""Locating a gold answer, which the data gives only as text."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from amgn.data.example import Example, Fact, Labels, Paragraph
from amgn.data.metrics import score_question
from amgn.features.features import ANSWER_TYPES, NO_SPAN
from amgn.features.tokens import TokenAlignment
from amgn.text.words import plain_spaces, stems


def occurrences(answer: str, text: str) -> Iterator[tuple[int, int, bool, bool]]:
    """Yield (start, end, is a whole word, has the same case). White space may differ."""
    words = answer.split()
    if not words:
        return
    for match in re.finditer(r"\s*".join(map(re.escape, words)), plain_spaces(text), re.IGNORECASE):
        start, end = match.span()
        inside = text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum()
        yield start, end, not inside, match[0].split() == words


def is_right(labels: Labels, answer: str) -> bool:
    """Whether the answer's F1 is over a half. A calibrated confidence is the probability of this."""
    return score_question(labels, answer, None)["f1"] > 0.5


def lacks_answer(example: Example, chosen: Sequence[int]) -> bool:
    """Whether "not found" is right for these paragraphs: it is unanswerable, or none of them is gold."""
    if gold := example.gold():
        return set(gold).isdisjoint(chosen)
    return bool(example.labels and example.labels.is_unanswerable)


def is_yes_or_no(labels: Labels) -> bool:
    """Whether the right answer is one of those two words."""
    return labels.answer.strip().lower() in ANSWER_TYPES[1:]


def _marked(labels: Labels, text: str, body: int) -> int | None:
    """Where the labels place the answer in a paragraph's text, whose sentences begin at `body`."""
    if labels.occurrence is None:
        return None
    starts = (body + start for start, *_ in occurrences(labels.answer, text[body:]))
    return next(islice(starts, labels.occurrence, None), None)


def _matches(labels: Labels, text: str) -> set[bool]:
    """For each place where the text has the answer or an alias, whether that is a whole word."""
    answers = (labels.answer, *labels.aliases)
    return {whole for answer in answers for _, _, whole, _ in occurrences(answer, text)}


def likeliest_fact(question: str, labels: Labels, paragraph: Paragraph) -> tuple[Fact, ...]:
    """The sentence that has the answer, if any does. Of several, the one with most words of the question."""
    text, spans = paragraph.layout()
    asked, merits = stems(question), {}
    marked = _marked(labels, text, min((start for start, _ in spans.values()), default=0))
    for index, (start, end) in spans.items():
        if marked is not None and start <= marked < end:
            return (paragraph.cite(index),)
        sentence = text[start:end]
        if found := {True} if is_yes_or_no(labels) else _matches(labels, sentence):
            merits[index] = max(found), len(asked & stems(sentence))
    return (paragraph.cite(max(merits, key=merits.__getitem__)),) if merits else ()


def answer_paragraphs(example: Example) -> list[int]:
    """The paragraphs that training takes the answer from.

    They are the gold ones or, with no supporting facts, those that hold the answer's text: as whole words if
    any does. Nothing tells them for such a question whose answer is yes or no, so it gets all its paragraphs.
    """
    labels = example.labels
    if not labels or labels.facts:
        return example.gold()
    if is_yes_or_no(labels):
        return example.readable()
    found = {
        (index, whole)
        for index in example.readable()
        for whole in _matches(labels, example.paragraphs[index].layout()[0])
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


def without_gold(example: Example, chosen: Sequence[int]) -> list[int]:
    """As many paragraphs as `chosen`, none of which could answer. If there are too few, `chosen` itself."""
    labels, titles = example.labels, {example.paragraphs[index].display_title for index in example.gold()}
    if not labels or not titles:
        return list(chosen)

    def could_answer(paragraph: Paragraph) -> bool:
        if is_yes_or_no(labels):
            return paragraph.display_title in titles
        return True in _matches(labels, paragraph.layout()[0])

    ranked = sorted(example.distractors(), key=lambda index: index not in chosen)
    others = [index for index in ranked if not could_answer(example.paragraphs[index])]
    return others[: len(chosen)] if len(others) >= len(chosen) else list(chosen)


def locate_answer(labels: Labels, gold: Sequence[TokenAlignment]) -> list[int]:
    """Its type, first and last token. Only `gold` is searched: a match in a distractor is a coincidence."""
    if (word := labels.answer.strip().lower()) in ANSWER_TYPES[1:]:
        return [ANSWER_TYPES.index(word), NO_SPAN, NO_SPAN]
    candidates = []
    for alignment in gold:
        supporting = [span for s, span in alignment.sentences.items() if alignment.cite(s) in labels.facts]
        marked = _marked(labels, alignment.text, min((a for a, _ in alignment.sentences.values()), default=0))
        for answer in (labels.answer, *labels.aliases):
            for start, end, whole, same_case in occurrences(answer, alignment.text):
                if alignment.holds(start, end):
                    tokens = alignment.tokens(start, end)
                    supported = any(a < end and start < b for a, b in supporting)
                    merit = start == marked, whole, answer == labels.answer, supported, same_case
                    candidates.append((merit, [0, tokens[0], tokens[-1]]))
    return max(candidates, key=lambda c: c[0])[1] if candidates else [0, NO_SPAN, NO_SPAN]
