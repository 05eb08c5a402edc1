"""Training rows for the pointers and the single-hop reader, which share an encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from amgn.data.example import Example, Paragraph
from amgn.features.features import ANSWER_TYPES, NO_SPAN
from amgn.features.labels import answer_paragraphs, locate_answer
from amgn.features.question import named_pair, paragraph_named
from amgn.features.tokens import PairEncoder
from amgn.readers.decomprc.labels import Decomposition
from amgn.readers.decomprc.plans import plan
from amgn.readers.decomprc.pointers import POINTER_COUNT, POINTERS, ROUTES, columns
from amgn.readers.passage import NULL, Passage, PassageBatch, collate_passages
from amgn.text.words import stems


@dataclass
class CoreRow:
    """A target that a row does not have is NO_SPAN."""

    input_ids: list[int]
    type_ids: list[int]
    bounds: list[int]
    answer: list[int]  # Type, first and last token.
    decomposition: list[int]  # The route, then each pointer's token.


class CoreBatch(NamedTuple):
    passages: PassageBatch
    answer: Tensor  # (B, 3)
    decomposition: Tensor  # (B, 1 + POINTER_COUNT)


def question_passage(encode: PairEncoder, question: str) -> Passage:
    """A question alone, in the paragraph's place, so that its tokens have offsets."""
    return Passage(encode, "", Example("", "", (Paragraph("", (question,)),)), 0)


def _row(passage: Passage, answer: Sequence[int] = (), decomposition: Sequence[int] = ()) -> CoreRow:
    targets = list(answer or [NO_SPAN] * 3), list(decomposition or [NO_SPAN] * (1 + POINTER_COUNT))
    return CoreRow(passage.encoded.ids, passage.encoded.type_ids, passage.bounds, *targets)


def pointer_row(encode: PairEncoder, label: Decomposition) -> CoreRow:
    """The training row that teaches the route and the pointers of one labelled question."""
    passage, pointers = question_passage(encode, label.question), [NO_SPAN] * POINTER_COUNT
    if label.pointers:
        edges = zip(label.pointers, POINTERS[label.route], strict=True)
        under = [passage.tokens(at - end, at - end + 1) for at, end in edges]
        pointers[columns(label.route)] = [tokens[0] if tokens else NO_SPAN for tokens in under]
    return _row(passage, decomposition=[ROUTES.index(label.route), *pointers])


def reading_rows(encode: PairEncoder, example: Example, chosen: Sequence[int]) -> Iterator[CoreRow]:
    """The question on each paragraph alone, and any yes/no sub-questions that its answer settles."""
    assert example.labels
    gold = answer_paragraphs(example)
    for index in chosen:
        passage = Passage(encode, example.question, example, index)
        kind, *span = locate_answer(example.labels, [passage] if index in gold else [])
        yield _row(passage, [kind, *(NULL if token == NO_SPAN else token for token in span)])
    for question, index, truth in settled_truths(example):
        kind = ANSWER_TYPES.index("yes" if truth else "no")
        yield _row(Passage(encode, question, example, index), [kind, NO_SPAN, NO_SPAN])


def settled_truths(example: Example) -> list[tuple[str, int, bool]]:
    """Of a logical comparison: each sub-question, its paragraph and its answer.

    If "both" is false, the paragraph with fewer of the question's words is taken to be why.
    """
    named = named_pair(example, example.gold()) if len(example.gold()) == 2 else []
    if not named or not example.labels:
        return []
    planned, pair = (
        plan(example.question, [edge for span, _ in named for edge in span]),
        [i for _, i in named],
    )
    asked, answer = list(zip(planned.questions, pair, strict=True)), example.labels.answer.strip().lower()
    if (
        planned.operation == "which is true"
        and (chosen := paragraph_named(answer, example, pair)) is not None
    ):
        return [(question, index, index == chosen) for question, index in asked]
    if (planned.operation, answer) in (("and", "yes"), ("or", "no")):
        return [(question, index, answer == "yes") for question, index in asked]
    if (planned.operation, answer) == ("and", "no"):
        first, second = (_missing(question, example.paragraphs[index]) for question, index in asked)
        return [(*asked[second > first], False)] if first != second else []
    return []


def _missing(question: str, paragraph: Paragraph) -> int:
    return len(stems(question) - stems(paragraph.layout()[0]))


def collate_rows(rows: Sequence[CoreRow], device: torch.device) -> CoreBatch:
    """Pad the core's training rows into a batch."""
    ids, types = [row.input_ids for row in rows], [row.type_ids for row in rows]
    return CoreBatch(
        collate_passages(ids, types, [row.bounds for row in rows], device),
        torch.tensor([row.answer for row in rows], device=device),
        torch.tensor([row.decomposition for row in rows], device=device),
    )
