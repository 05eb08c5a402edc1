"""The judge: a cross-encoder that settles yes or no, from the paragraphs that a reader cites.

A reader learns this poorly from a few thousand questions. An encoder that was trained for natural language
inference starts well ahead, with the paragraphs as its premise and the question as its hypothesis.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from amgn.config import EncoderConfig, Rules
from amgn.data.example import Example
from amgn.features.batch import TokenBatch, by_length, collate_tokens
from amgn.features.casing import recase
from amgn.features.question import conjuncts
from amgn.nn import encoder
from amgn.nn.component import Component, DatasetSpec
from amgn.nn.lora import add_adapters
from amgn.nn.trainable import Trainable
from amgn.readers.base import finite

_LOGIT_SCALE = 0.3  # An inference model is far surer of a question than it should be.
_BATCH_SIZE = 8


@dataclass
class Case:
    """Paragraphs, and then their question."""

    input_ids: list[int]
    type_ids: list[int]
    yes: int = 0


class CaseBatch(NamedTuple):
    tokens: TokenBatch
    yes: Tensor  # (B,)


def collate_cases(cases: Sequence[Case], device: torch.device) -> CaseBatch:
    """Pad B cases to the longest of them."""
    tokens = collate_tokens([case.input_ids for case in cases], [case.type_ids for case in cases], device)
    return CaseBatch(tokens, torch.tensor([case.yes for case in cases], device=device))


class Judge(Component, Trainable):
    first_token_only = question_last = True

    def __init__(self, config: EncoderConfig, architecture: PreTrainedConfig, *, pretrained: bool) -> None:
        super().__init__()
        self.config = config
        labels = {str(name).lower(): int(index) for index, name in (architecture.id2label or {}).items()}
        if not {"entailment", "contradiction"} <= labels.keys():
            architecture.num_labels, labels = 2, {"contradiction": 0, "entailment": 1}
        self._yes, self._no = labels["entailment"], labels["contradiction"]
        self.classifier = encoder.build(AutoModelForSequenceClassification, config, architecture, pretrained)
        add_adapters(self.classifier.base_model, config)

    def pretrained(self) -> list[nn.Module]:
        return [self.classifier.base_model]

    def forward(self, batch: CaseBatch) -> Tensor:
        """The (B,) float32 log-odds of yes."""
        logits = encoder.run(self.classifier, batch.tokens).logits.float()
        return _LOGIT_SCALE * (logits[:, self._yes] - logits[:, self._no])

    def loss(self, output: Tensor, batch: CaseBatch) -> Tensor:
        """The (B,) binary cross-entropy of those log-odds."""
        return F.binary_cross_entropy_with_logits(output, batch.yes.float(), reduction="none")

    def case(self, example: Example, paragraphs: Iterable[int], yes: bool = False) -> Case:
        """A question, with those of its paragraphs that are to decide it."""
        tokens = self.encode_pair(example.question, [example.paragraphs[index] for index in paragraphs])
        return Case(tokens.ids, tokens.type_ids, int(yes))

    def dataset_spec(self, part: str, tokenizer: Tokenizer) -> DatasetSpec:
        def rows(example: Example, _: int, chosen: Sequence[int]) -> list[Case]:
            yes = bool(example.labels and example.labels.answer.strip().lower() == "yes")
            return [self.case(recase(example), chosen, yes)]

        return DatasetSpec(Case, rows, collate_cases, ())

    def rule(self, asked: Sequence[tuple[Example, Sequence[int]]], rules: Rules) -> list[float]:
        """The probability of yes for each question, given the indices of the paragraphs that are cited."""
        split = conjuncts if rules.conjuncts else lambda example, cited: [(example.question, cited)]
        cases = [
            [self.case(replace(example, question=text), own) for text, own in split(example, cited)]
            for example, cited in asked
        ]
        found = iter(self.weigh([case for parts in cases for case in parts]))
        return [min(next(found) for _ in parts) for parts in cases]

    @torch.inference_mode()
    def weigh(self, cases: Sequence[Case]) -> list[float]:
        """Each case's probability of yes."""
        found: dict[int, float] = {}
        for batch in by_length([case.input_ids for case in cases], _BATCH_SIZE):
            (logits,) = finite(self(collate_cases([cases[i] for i in batch], self.classifier.device)))
            found.update(zip(batch, logits.sigmoid().tolist(), strict=True))
        return [found[i] for i in range(len(cases))]
