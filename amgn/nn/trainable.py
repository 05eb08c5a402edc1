"""What training needs from a selector or a reader."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn


class Trainable(nn.Module, ABC):
    @abstractmethod
    def pretrained(self) -> list[nn.Module]:
        """The modules that start from pretrained weights, the Hugging Face encoder first."""

    @abstractmethod
    def loss(self, output: Any, batch: Any) -> Tensor:
        """(B,): one loss an example."""
