"""Numbering and counting the distinct values of a tensor of indices."""

import torch
from torch import Tensor

MARKED_RANGE = 8  # Sorting a number costs about as much as passing over this many.


def distinct(numbers: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`numbers.unique(return_inverse=True)` for numbers in range(count). A short range needs no sort."""
    if not numbers.is_cpu or count > MARKED_RANGE * numbers.numel():
        return numbers.unique(return_inverse=True)
    seen = numbers.new_zeros(count, dtype=torch.bool).index_fill_(0, numbers.flatten(), True)
    return seen.nonzero()[:, 0], seen.cumsum(0).take(numbers).sub_(1)


def occurrences(indices: Tensor, count: int) -> Tensor:
    """How often each of range(count) occurs, as torch.bincount gives it, which would wait for the device."""
    return indices.new_zeros(count).scatter_add_(0, indices, torch.ones_like(indices))
