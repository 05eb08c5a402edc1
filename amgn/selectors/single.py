"""The paper's selector: scores each paragraph alone against the question."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn.config import Rules
from amgn.data.example import Example, Selection
from amgn.features.batch import by_length
from amgn.nn import encoder
from amgn.selectors.base import BATCH_SIZE, Selector
from amgn.selectors.candidates import Pair, PairBatch, collate_pairs, encode_pairs


class SingleSelector(Selector):
    row_type = Pair
    rows = staticmethod(encode_pairs)
    collate = staticmethod(collate_pairs)

    def forward(self, batch: PairBatch) -> Tensor:
        """Score each pair: (B,) float32 logits that its paragraph holds a supporting fact."""
        return encoder.run(self.classifier, batch.tokens).logits[:, 0].float()

    def loss(self, output: Tensor, batch: PairBatch) -> Tensor:
        """The (B,) binary cross-entropy of those logits."""
        return F.binary_cross_entropy_with_logits(output, batch.relevant.float(), reduction="none")

    @torch.inference_mode()
    def select(self, examples: Sequence[Example], rules: Rules) -> list[Selection]:
        rows = [encode_pairs(self.encode_pair, example, example.readable()) for example in examples]
        pairs = [pair for row in rows for pair in row]
        # Copies of one paragraph share a score, so that rounding in their batches cannot order them.
        scores: dict[tuple[int, ...], float] = {}
        for batch in by_length([pair.input_ids for pair in pairs], BATCH_SIZE):
            logits = self(collate_pairs([pairs[i] for i in batch], self.classifier.device))
            scores.update(zip((tuple(pairs[i].input_ids) for i in batch), logits.tolist(), strict=True))
        selections = []
        for example, row in zip(examples, rows, strict=True):
            score = {
                p: scores[tuple(pair.input_ids)] for p, pair in zip(example.readable(), row, strict=True)
            }
            selections.append(Selection(sorted(score, key=lambda p: -score[p])[: self.config.top_k]))
        return selections
