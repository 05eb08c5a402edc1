"""Dropout on attention weights. A hash of one seed decides it, so every backend drops the same links."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def new_seed(dropout: float, device: torch.device) -> Tensor | None:
    """The one number that a call's dropout draws from torch's generator."""
    return torch.randint(2**31, (), device=device) if dropout else None


def drop_threshold(dropout: float) -> int:
    """A link is dropped when 24 random bits fall below this."""
    return round(dropout * 2**24)


def keep_scale(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _mix(x: Tensor) -> Tensor:
    """A 32-bit hash, held in int64."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def kept_links(seed: Tensor, plane: Tensor, link: Tensor, threshold: int) -> Tensor:
    """Whether dropout keeps each numbered link of each numbered head. The two broadcast together."""
    stream = _mix((_mix(plane) + seed) & _WORD)
    return _mix(_mix(link & _WORD) ^ stream) >> 8 >= threshold
