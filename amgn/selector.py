"""The paragraph selector: scores each paragraph alone against the question."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from amgn.config import SelectorConfig
from amgn.data.batch import PairBatch, collate_pairs
from amgn.data.example import Example
from amgn.data.featurize import encode_pair
from amgn.data.tokens import PairEncoder
from amgn.nn import encoder
from amgn.nn.trainable import Trainable


class Selector(Trainable):
    def __init__(self, config: SelectorConfig, architecture: PreTrainedConfig, *, pretrained: bool) -> None:
        super().__init__()
        architecture.num_labels = 1
        weights = config.encoder if pretrained else None
        self.classifier = encoder.build(AutoModelForSequenceClassification, architecture, weights)

    def pretrained(self) -> list[nn.Module]:
        return [self.classifier.base_model]

    def forward(self, batch: PairBatch) -> Tensor:
        """(B,) float32 logits that the paragraph holds a supporting fact."""
        return encoder.run(self.classifier, batch.tokens).logits[:, 0].float()

    def loss(self, output: Tensor, batch: PairBatch) -> Tensor:
        """(B,)"""
        return F.binary_cross_entropy_with_logits(output, batch.relevant.float(), reduction="none")

    @torch.inference_mode()
    def rank(
        self,
        encode: PairEncoder,
        examples: Sequence[Example],
        candidates: Sequence[Sequence[int]],
        batch_size: int = 16,
    ) -> list[list[int]]:
        """Each example's `candidates` (paragraph indices), best first."""
        pairs = {
            (e, p): encode_pair(encode, example, p)
            for e, example in enumerate(examples)
            for p in candidates[e]
        }
        order = sorted(pairs, key=lambda key: len(pairs[key].input_ids))
        scores: dict[tuple[int, int], float] = {}
        for first in range(0, len(order), batch_size):
            keys = order[first : first + batch_size]
            logits = self(collate_pairs([pairs[key] for key in keys], self.classifier.device))
            scores.update(zip(keys, logits.tolist(), strict=True))
        # Copies of one paragraph share a score, so that rounding in their batches cannot order them.
        shared = {(e, tuple(pairs[e, p].input_ids)): score for (e, p), score in scores.items()}
        return [
            sorted(indices, key=lambda p: -shared[e, tuple(pairs[e, p].input_ids)])
            for e, indices in enumerate(candidates)
        ]
