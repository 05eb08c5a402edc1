"""What training needs from a selector or a reader."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn


class Trainable(nn.Module, ABC):
    first_token_only: ClassVar[bool] = False  # Whether it reads no other of the encoder's last states.

    @abstractmethod
    def pretrained(self) -> list[nn.Module]:
        """The modules that start from pretrained weights, the Hugging Face encoder first."""

    @abstractmethod
    def loss(self, output: Any, batch: Any) -> Tensor:
        """The (B,) losses of a batch, from what `forward` gave for it: one for each example."""
