"""What the selectors share: a cross-encoder, and how they are trained and called."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from amgn.config import Rules, SelectorConfig
from amgn.data.example import Example, Selection
from amgn.features.tokens import PairEncoder
from amgn.nn import encoder
from amgn.nn.component import Component, DatasetSpec
from amgn.nn.lora import add_adapters
from amgn.nn.trainable import Trainable

BATCH_SIZE = 16


class Selector(Component, Trainable):
    row_type: ClassVar[type]  # The dataclass of a training row.
    first_token_only = True

    def __init__(self, config: SelectorConfig, architecture: PreTrainedConfig, *, pretrained: bool) -> None:
        super().__init__()
        self.config = config
        architecture.num_labels = 1
        self.classifier = encoder.build(AutoModelForSequenceClassification, config, architecture, pretrained)
        add_adapters(self.classifier.base_model, config)

    def pretrained(self) -> list[nn.Module]:
        return [self.classifier.base_model]

    def dataset_spec(self, part: str, tokenizer: Tokenizer) -> DatasetSpec:
        encode = PairEncoder(tokenizer, self.config.max_length)
        return DatasetSpec(
            self.row_type, lambda example, _, chosen: self.rows(encode, example, chosen), self.collate, ()
        )

    @staticmethod
    @abstractmethod
    def rows(encode: PairEncoder, example: Example, chosen: Sequence[int]) -> Sequence[Any]:
        """The training rows for some paragraphs of a question."""

    @staticmethod
    @abstractmethod
    def collate(rows: Sequence[Any], device: torch.device) -> Any: ...

    @abstractmethod
    def select(self, examples: Sequence[Example], rules: Rules) -> list[Selection]:
        """At most `top_k` readable paragraphs of each example."""
