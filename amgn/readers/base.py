"""What the pipeline and the trainer need of a reader."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

from tokenizers import Tokenizer
from torch import Tensor
from transformers import PreTrainedConfig

from amgn.config import GraphConfig, ReaderConfig
from amgn.data.example import Example, Selection
from amgn.explain.explanation import Explanation
from amgn.nn.component import Component
from amgn.nn.component import DatasetSpec as DatasetSpec
from amgn.text.hub_tagger import HubTagger
from amgn.text.mentions import load_hub_tagger

# Unlabelled examples, what the selector chose of each, and a batch size.
Answerer = Callable[[Sequence[Example], Sequence[Selection], int], list[Explanation]]


class Reader(Component):
    config_type: ClassVar[type[ReaderConfig]]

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
        return load_hub_tagger(self.graph.mentions) if self.uses_mentions else None


def finite(*tensors: Tensor) -> list[Tensor]:
    """The same tensors on the CPU, once they are known to be fit to decode."""
    moved = [tensor.cpu() for tensor in tensors]
    if not all(tensor.isfinite().all() for tensor in moved):
        raise FloatingPointError("the model gives scores that are not finite")
    return moved
