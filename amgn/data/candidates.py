"""What the selectors see of a question: its paragraphs singly, or all of them together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from amgn.data.batch import TokenBatch, collate_tokens, span_mask
from amgn.data.example import Example
from amgn.data.links import LINK_CLUES, OWN_CLUES, Clues
from amgn.data.tokens import PairEncoder


@dataclass
class Pair:
    """The question and one paragraph."""

    input_ids: list[int]
    type_ids: list[int]
    question: list[int]  # Its span.
    relevant: int = 0


@dataclass
class Candidates:
    """P pairs of one question, end to end, with their clues."""

    input_ids: list[int]
    type_ids: list[int]
    lengths: list[int]
    question: list[int]  # (P, 2)
    own: list[int]  # (P, OWN_CLUES)
    links: list[int]  # (P, P, LINK_CLUES)
    relevant: list[int]


class PairBatch(NamedTuple):
    tokens: TokenBatch
    question_mask: Tensor  # (B, L) bool
    relevant: Tensor  # (B,)


class CandidateBatch(NamedTuple):
    pairs: PairBatch  # One row for each true cell of `present`.
    own: Tensor  # (rows, OWN_CLUES)
    present: Tensor  # (B, P) bool
    links: Tensor  # (B, P, P, LINK_CLUES)


def encode_pairs(encode: PairEncoder, example: Example, chosen: Sequence[int]) -> list[Pair]:
    gold = set(example.gold())
    encoded = encode.each(example.question, [example.paragraphs[index] for index in chosen])
    return [
        Pair(tokens.ids, tokens.type_ids, [tokens.question.start, tokens.question.stop], int(index in gold))
        for index, tokens in zip(chosen, encoded, strict=True)
    ]


def encode_candidates(encode: PairEncoder, example: Example, chosen: Sequence[int]) -> list[Candidates]:
    if not chosen:
        return []
    chosen = example.distinct(chosen)
    pairs = encode_pairs(encode, example, chosen)
    clues, slots = Clues(example.question, [example.paragraphs[i] for i in chosen]), range(len(chosen))
    row = Candidates(
        input_ids=[token for pair in pairs for token in pair.input_ids],
        type_ids=[kind for pair in pairs for kind in pair.type_ids],
        lengths=[len(pair.input_ids) for pair in pairs],
        question=[edge for pair in pairs for edge in pair.question],
        own=[clue for i in slots for clue in clues.own(i)],
        links=[clue for i in slots for j in slots for clue in clues.link(i, j)],
        relevant=[pair.relevant for pair in pairs],
    )
    return [row]


def collate_pairs(rows: Sequence[Pair], device: torch.device) -> PairBatch:
    tokens = collate_tokens([row.input_ids for row in rows], [row.type_ids for row in rows], device)
    question = span_mask(torch.tensor([row.question for row in rows], device=device), tokens.mask.shape[1])
    return PairBatch(tokens, question, torch.tensor([row.relevant for row in rows], device=device))


def collate_candidates(rows: Sequence[Candidates], device: torch.device) -> CandidateBatch:
    most = max(len(row.lengths) for row in rows)
    present = torch.zeros(len(rows), most, dtype=torch.bool)
    links = torch.zeros(len(rows), most, most, LINK_CLUES, dtype=torch.long)
    pairs = []
    for b, row in enumerate(rows):
        count, start = len(row.lengths), 0
        present[b, :count] = True
        links[b, :count, :count] = torch.tensor(row.links).view(count, count, LINK_CLUES)
        for i, length in enumerate(row.lengths):
            part = slice(start, start := start + length)
            span = row.question[2 * i : 2 * i + 2]
            pairs.append(Pair(row.input_ids[part], row.type_ids[part], span, row.relevant[i]))
    own = torch.tensor([clue for row in rows for clue in row.own]).view(-1, OWN_CLUES)
    return CandidateBatch(collate_pairs(pairs, device), own.to(device), present.to(device), links.to(device))
