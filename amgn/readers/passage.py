"""What the readers share that encode one paragraph at a time.

The first token stands for "no span here", as in SQuAD 2.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amgn.config import Rules
from amgn.data.example import Example
from amgn.features.batch import TokenBatch, by_length, collate_tokens, span_mask
from amgn.features.features import DROPPED
from amgn.features.spans import TextSpans
from amgn.features.tokens import PairEncoder, TokenAlignment
from amgn.nn.masked import mask_logits
from amgn.prediction import Evidence, Quote
from amgn.readers.decoding import answer_sentences, best_span
from amgn.text.words import number_words

NULL = 0


class PassageBatch(NamedTuple):
    tokens: TokenBatch
    allowed: Tensor  # (B, L) bool: the paragraph's tokens, and the first

    def span_logits(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Split a head's (B, L, 2) scores into masked float32 logits of the start and the end, (B, L)."""
        return mask_logits(self.allowed, scores[..., 0]), mask_logits(self.allowed, scores[..., 1])


def collate_passages(
    ids: Sequence[list[int]],
    types: Sequence[list[int]],
    ranges: Sequence[Sequence[int]],
    device: torch.device,
) -> PassageBatch:
    """Pad B passages.

    Args:
        ids: Each one's tokens.
        types: Their type ids.
        ranges: Each paragraph's first token, and the one after its last.
        device: Where the tensors go.

    Returns:
        The tokens, and those of them at which a span may lie.
    """
    tokens = collate_tokens(ids, types, device)
    allowed = span_mask(torch.tensor(ranges, device=device), tokens.mask.shape[1])
    allowed[:, NULL] = True
    return PassageBatch(tokens, allowed)


class Passage(TokenAlignment):
    """One paragraph beside one question."""

    def __init__(self, encode: PairEncoder, question: str, example: Example, index: int) -> None:
        paragraph = example.paragraphs[index]
        self.encoded = encode(question, [paragraph])
        super().__init__(index, paragraph, self.encoded, self.encoded.paragraphs[0])
        self.spans = TextSpans(example, index)
        self._words = torch.tensor(
            number_words({0: self.text}, ((0, *span) for span in self.encoded.offsets))
        )
        self.visible = self._words >= 0

    @property
    def bounds(self) -> list[int]:
        return [self.positions.start, self.positions.stop]

    def seen(self) -> list[int]:
        """The sentences that are in the window, whole or in part."""
        return [s for rank, (s, span) in enumerate(self.sentences.items()) if not rank or self.tokens(*span)]

    def best_span(self, start: Tensor, end: Tensor, rules: Rules) -> tuple[int, int]:
        """The best span's first and last token, from (L,) logits. There must be a visible token."""
        return best_span(self._words, start, end, rules)

    def quote(self, first: int, last: int) -> Quote:
        """The text from one token to another, widened to whole words."""
        return Quote(**self.spans.words(self.encoded.offsets[first][0], self.encoded.offsets[last][1]))


def read_passages(
    read: Callable[[PassageBatch], Sequence[Tensor]],
    passages: Sequence[Passage],
    size: int,
    device: torch.device,
) -> list[tuple[Tensor, ...]]:
    """Each passage's row of what `read` gives, from batches of similar length."""
    rows: dict[int, tuple[Tensor, ...]] = {}
    for indices in by_length([passage.encoded.ids for passage in passages], size):
        some = [passages[i] for i in indices]
        ids, types = [p.encoded.ids for p in some], [p.encoded.type_ids for p in some]
        outputs = read(collate_passages(ids, types, [p.bounds for p in some], device))
        rows.update(zip(indices, zip(*outputs, strict=True), strict=True))
    return [rows[i] for i in range(len(passages))]


def count_dropped(passages: Sequence[Passage]) -> list[int]:
    """The counts that `DROPPED` names."""
    cut = [sum(p.encoded.dropped for p in passages), sum(len(p.sentences) - len(p.seen()) for p in passages)]
    return cut + [0] * (len(DROPPED) - len(cut))


def cite(example: Example, spans: Iterable[tuple[Quote, float]]) -> list[Evidence]:
    """The sentences that hold these spans, each with the probability of its likeliest."""
    best: dict[tuple[int, int], float] = {}
    for quote, probability in spans:
        for key in answer_sentences(example, quote):
            best[key] = max(probability, best.get(key, 0))
    return [Evidence(**TextSpans(example, p).sentence(s), probability=prob) for (p, s), prob in best.items()]
