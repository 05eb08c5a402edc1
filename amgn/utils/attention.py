"""Choosing among PyTorch's attention kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Rule out the kernel that torch prefers on recent GPUs.

    It plans each new shape slowly. With a mask, it also gives NaN gradients at some lengths where a row's
    scores are all very low, as they are in RoBERTa-large.
    """
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield
