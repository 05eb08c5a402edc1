"""One allocation that is cut into a call's buffers, without a view for each."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Part:
    """A stretch of a contiguous tensor. A kernel needs only its address, which costs no call of torch."""

    __slots__ = ("_offset", "_whole", "dtype")

    def __init__(self, whole: Tensor, offset: int, dtype: torch.dtype | None = None) -> None:
        """It starts `offset` of the whole's elements in, and holds `dtype` if that is not the whole's."""
        self._whole, self._offset, self.dtype = whole, offset, dtype or whole.dtype

    def data_ptr(self) -> int:
        return self._whole.data_ptr() + self._offset * self._whole.itemsize

    def get_device(self) -> int:
        return self._whole.get_device()

    def after(self, elements: int) -> "Part":
        return Part(self._whole, self._offset + elements, self.dtype)

    def holding(self, dtype: torch.dtype) -> "Part":
        return Part(self._whole, self._offset, dtype)

    def tensor(self) -> Tensor:
        """A flat view from its start to the end of the whole."""
        return self._whole.view(-1)[self._offset :].view(self.dtype)

    def strided(self, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        """A view in the whole's dtype."""
        return self._whole.as_strided(shape, strides, self._whole.storage_offset() + self._offset)


def carve(like: Tensor, *sizes: int) -> list[Part]:
    """Parts of one new tensor in the dtype of `like`, each starting at a multiple of 16 elements."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + (size + 15) // 16 * 16)
    whole = like.new_empty(offsets.pop())
    return [Part(whole, offset) for offset in offsets]
