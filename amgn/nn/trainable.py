"""What training needs from a selector or a reader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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


_terms: ContextVar[list[tuple[str, Tensor]] | None] = ContextVar("terms", default=None)


def term(name: str, losses: Tensor) -> Tensor:
    """Name one summand of a loss, and return it. `losses` is (B,), and already has its weight."""
    if (recorded := _terms.get()) is not None:
        recorded.append((name, losses.detach()))
    return losses


@contextmanager
def recording_terms() -> Iterator[list[tuple[str, Tensor]]]:
    """Collect the terms that are named within the block."""
    recorded: list[tuple[str, Tensor]] = []
    token = _terms.set(recorded)
    try:
        yield recorded
    finally:
        _terms.reset(token)
