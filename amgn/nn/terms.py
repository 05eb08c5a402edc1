"""The named terms of a loss, which training's log shows one by one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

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
