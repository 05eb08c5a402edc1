"""What the pipeline and the trainer need of a reader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedConfig

from amgn.config import GraphConfig, ReaderConfig
from amgn.data.example import Example
from amgn.data.selection import Selection
from amgn.explain.explanation import Explanation
from amgn.text.hub_tagger import HubTagger
from amgn.text.mentions import load_hub_tagger

# Unlabelled examples, what the selector chose of each, and a batch size.
Answerer = Callable[[Sequence[Example], Sequence[Selection], int], list[Explanation]]


@dataclass(frozen=True)
class DatasetSpec:
    """The training data of one part of a reader."""

    row_type: type  # A dataclass of integers and lists of them.
    # From a labelled example, its position in the data, and its paragraphs to read.
    rows: Callable[[Example, int, Sequence[int]], Sequence[Any]]
    collate: Callable[[Sequence[Any], torch.device], Any]
    settings: Any  # JSON of what else decides the rows, for the cache's key.
    schedule: Mapping[str, Any] = field(default_factory=dict)  # In place of those of `reader_training`.
    # From an example and its paragraphs: what `rows` will hand to the reader's tagger.
    texts_to_tag: Callable[[Example, Sequence[int]], Sequence[str]] = lambda example, chosen: ()


class Reader(nn.Module, ABC):
    config_type: ClassVar[type[ReaderConfig]]
    # The submodules to train, in order; "" is the whole. Each is a `Trainable` that runs all its layers in
    # every pass, as ZeRO needs. The rows of a later one may be made by running the earlier ones.
    parts: ClassVar[tuple[str, ...]] = ("",)
    fused: ClassVar[bool] = False  # Whether it runs on amgn_kernels.
    uses_mentions: ClassVar[bool] = False

    def __init__(
        self, config: Any, graph: GraphConfig, architecture: PreTrainedConfig, *, pretrained: bool
    ) -> None:
        super().__init__()
        self.config, self.graph = config, self.graph_settings(graph)

    @classmethod
    def graph_settings(cls, graph: GraphConfig) -> GraphConfig:
        """What this kind of reader uses of a model's `graph`. By default it builds no edges."""
        return graph.with_only()

    @classmethod
    def check_training_files(cls, config: Any) -> str:
        """Refuse any bad file that the settings name, and return a digest of their content."""
        return ""

    @abstractmethod
    def pretrained(self) -> list[nn.Module]:
        """The modules that start from pretrained weights, the Hugging Face encoder first."""

    @abstractmethod
    def dataset_spec(self, part: str, tokenizer: Tokenizer) -> DatasetSpec:
        """Say how to make and batch the training data.

        Args:
            part: One of `parts`.
            tokenizer: The reader's.

        Returns:
            The type of a row, and the functions that make and collate rows.
        """

    @abstractmethod
    def answerer(self, tokenizer: Tokenizer) -> Answerer:
        """Make the function that the pipeline predicts with.

        Args:
            tokenizer: The reader's.

        Returns:
            A function of examples, their selections and a batch size, which explains each example in
            order.
        """

    @cached_property
    def tagger(self) -> HubTagger | None:
        """The Hugging Face model that finds its mentions, if one does. It is not saved with the reader."""
        return load_hub_tagger(self.graph.mentions) if self.uses_mentions else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def finite(*tensors: Tensor) -> list[Tensor]:
    """The same tensors on the CPU, once they are known to be fit to decode."""
    moved = [tensor.cpu() for tensor in tensors]
    if not all(tensor.isfinite().all() for tensor in moved):
        raise FloatingPointError("the model gives scores that are not finite")
    return moved
