"""What a model's selector, judge and reader have in common: how each is built, trained and loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer
from torch import nn

from amgn.data.example import Example
from amgn.features.tokens import PairEncoder
from amgn.text.hub_tagger import HubTagger


@dataclass(frozen=True)
class DatasetSpec:
    """The training data of one part of a component."""

    row_type: type  # A dataclass of integers and lists of them.
    # From a labelled example, its position in the data, and its paragraphs to read.
    rows: Callable[[Example, int, Sequence[int]], Sequence[Any]]
    collate: Callable[[Sequence[Any], torch.device], Any]
    settings: Any  # JSON of what else decides the rows, for the cache's key.
    schedule: Mapping[str, Any] = field(default_factory=dict)  # In place of those of `reader_training`.
    # From an example and its paragraphs: what `rows` will hand to the reader's tagger.
    texts_to_tag: Callable[[Example, Sequence[int]], Sequence[str]] = lambda example, chosen: ()


class Component(nn.Module, ABC):
    """A Hugging Face encoder, and the layers above it."""

    # The submodules to train, in order; "" is the whole. Each is a `Trainable` that runs all its layers in
    # every pass, as ZeRO needs. The rows of a later one may be made by running the earlier ones.
    parts: ClassVar[tuple[str, ...]] = ("",)
    first_token_only: ClassVar[bool] = False  # Whether it reads no other of the encoder's last states.
    question_last: ClassVar[bool] = False  # Whether the encoder reads the paragraphs first.
    fused: ClassVar[bool] = False  # Whether it runs on amgn_kernels.
    uses_mentions: ClassVar[bool] = False

    config: Any
    tokenizer: Tokenizer  # `components.build` gives it the one that is saved beside its architecture.

    @abstractmethod
    def pretrained(self) -> list[nn.Module]:
        """The modules that start from pretrained weights, the Hugging Face encoder first."""

    @abstractmethod
    def dataset_spec(self, part: str, tokenizer: Tokenizer) -> DatasetSpec:
        """Say how to make and batch the training data.

        Args:
            part: One of `parts`.
            tokenizer: The component's.

        Returns:
            The type of a row, and the functions that make and collate rows.
        """

    @cached_property
    def encode_pair(self) -> PairEncoder:
        """Lays a question and its paragraphs out for the encoder."""
        return PairEncoder(self.tokenizer, self.config.max_length, question_last=self.question_last)

    @cached_property
    def tagger(self) -> HubTagger | None:
        """The Hugging Face model that finds its mentions, if one does. It is not saved."""
        return None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
