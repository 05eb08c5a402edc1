"""What the selectors see of a question: its paragraphs singly, or all of them together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from amgn.data.example import Example
from amgn.features.batch import TokenBatch, collate_tokens, pad_links, span_mask, split_tokens
from amgn.features.tokens import PairEncoder
from amgn.selectors.lexical import LINK_FEATURES, OWN_FEATURES, LexicalFeatures


@dataclass
class Pair:
    """The question and one paragraph."""

    input_ids: list[int]
    type_ids: list[int]
    question: list[int]  # Its span.
    relevant: int = 0


@dataclass
class Candidates:
    """P pairs of one question, end to end, with their lexical features."""

    input_ids: list[int]
    type_ids: list[int]
    lengths: list[int]
    question: list[int]  # (P, 2)
    own: list[int]  # (P, OWN_FEATURES)
    links: list[int]  # (P, P, LINK_FEATURES)
    relevant: list[int]


class PairBatch(NamedTuple):
    tokens: TokenBatch
    question_mask: Tensor  # (B, L) bool
    relevant: Tensor  # (B,)


class CandidateBatch(NamedTuple):
    pairs: PairBatch  # One row for each true cell of `present`.
    own: Tensor  # (rows, OWN_FEATURES)
    present: Tensor  # (B, P) bool
    links: Tensor  # (B, P, P, LINK_FEATURES)
    question_width: int  # The columns that hold every question.


def encode_pairs(encode: PairEncoder, example: Example, chosen: Sequence[int]) -> list[Pair]:
    gold = set(example.gold())
    encoded = encode.each(example.question, [example.paragraphs[index] for index in chosen])
    return [
        Pair(tokens.ids, tokens.type_ids, [tokens.question.start, tokens.question.stop], int(index in gold))
        for index, tokens in zip(chosen, encoded, strict=True)
    ]


@dataclass(frozen=True)
class Shortlist:
    """The P paragraphs of one question that are still in the running."""

    indices: list[int]  # In the example.
    pairs: list[Pair]
    own: list[list[int]]  # (P, OWN_FEATURES)
    lexical: LexicalFeatures
    slots: list[int]  # In `lexical`.
    priors: Tensor | None = None  # (P, P) logits that a search adds, by the example's own indices.

    @classmethod
    def of(cls, encode: PairEncoder, example: Example, chosen: Sequence[int]) -> Self:
        indices = example.distinct(chosen)  # Copies of one paragraph would be paired with each other.
        lexical = LexicalFeatures(example.question, [example.paragraphs[i] for i in indices])
        slots = list(range(len(indices)))
        pairs, own = encode_pairs(encode, example, indices), [*map(lexical.own, slots)]
        return cls(indices, pairs, own, lexical, slots)

    @property
    def width(self) -> int:
        """The columns of tokens that hold the question."""
        return self.pairs[0].question[1]

    def links(self, first: int) -> list[list[int]]:
        """(P, LINK_FEATURES), from one of the paragraphs to each."""
        return [self.lexical.link(self.slots[first], slot) for slot in self.slots]

    def keep(self, positions: Sequence[int]) -> Self:
        names = ("indices", "pairs", "own", "slots")
        kept: dict[str, Any] = {name: [getattr(self, name)[i] for i in positions] for name in names}
        return replace(self, **kept)


def encode_candidates(encode: PairEncoder, example: Example, chosen: Sequence[int]) -> list[Candidates]:
    if not chosen:
        return []
    shortlist = Shortlist.of(encode, example, chosen)
    pairs = shortlist.pairs
    row = Candidates(
        input_ids=[token for pair in pairs for token in pair.input_ids],
        type_ids=[kind for pair in pairs for kind in pair.type_ids],
        lengths=[len(pair.input_ids) for pair in pairs],
        question=[edge for pair in pairs for edge in pair.question],
        own=[value for own in shortlist.own for value in own],
        links=[value for i in range(len(pairs)) for link in shortlist.links(i) for value in link],
        relevant=[pair.relevant for pair in pairs],
    )
    return [row]


def collate_pairs(rows: Sequence[Pair], device: torch.device) -> PairBatch:
    tokens = collate_tokens([row.input_ids for row in rows], [row.type_ids for row in rows], device)
    question = span_mask(torch.tensor([row.question for row in rows], device=device), tokens.mask.shape[1])
    return PairBatch(tokens, question, torch.tensor([row.relevant for row in rows], device=device))


def collate_candidates(rows: Sequence[Candidates], device: torch.device) -> CandidateBatch:
    present, links = pad_links(rows, LINK_FEATURES)
    spans = (row.question[i : i + 2] for row in rows for i in range(0, len(row.question), 2))
    relevant = (label for row in rows for label in row.relevant)
    pairs = list(map(Pair, *split_tokens(rows), spans, relevant))
    own = torch.tensor([value for row in rows for value in row.own]).view(-1, OWN_FEATURES)
    width = max(pair.question[1] for pair in pairs)
    return CandidateBatch(
        collate_pairs(pairs, device), own.to(device), present.to(device), links.to(device), width
    )
