"""Choosing among PyTorch's attention kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def for_any_length() -> Iterator[None]:
    """For batches of many shapes. cuDNN's kernel, the default on some GPUs, plans each new shape slowly."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield
