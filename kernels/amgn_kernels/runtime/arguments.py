"""Checking and casting the ops' arguments."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.runtime.torch_private import copy_all


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def common_device(first: Tensor, *others: Tensor) -> torch.device:
    device = first.device
    for other in others:
        if other.device != device:
            raise ValueError(f"all tensors must be on one device, got {device} and {other.device}")
    return device


def _autocasting(device: torch.device) -> bool:
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def compute_dtype(name: str, tensor: Tensor) -> torch.dtype:
    """The tensor's dtype, or autocast's where that applies."""
    if not tensor.is_floating_point():
        raise ValueError(f"{name} must be floating point, got {tensor.dtype}")
    if tensor.dtype != torch.float64 and _autocasting(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def no_autocast(device: torch.device) -> Any:
    return torch.autocast(device.type, enabled=False) if _autocasting(device) else nullcontext()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # Even a no-op `to` costs a microsecond.


def cast_all(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> Sequence[Tensor]:
    """`cast` of each to its dtype, in one launch, where no gradient is recorded."""
    if all(tensor.dtype == dtype for tensor, dtype in zip(tensors, dtypes, strict=True)):
        return tensors
    copies = [
        tensor.new_empty(tensor.shape, dtype=dtype) for tensor, dtype in zip(tensors, dtypes, strict=True)
    ]
    copy_all(copies, list(tensors))
    return copies


def unit_stride(tensor: Tensor) -> Tensor:
    """The kernels take any strides but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and starting at a multiple of 16 bytes, so that GPU kernels can load whole vectors."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
