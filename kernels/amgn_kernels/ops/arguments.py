"""Checking and casting the ops' arguments, and choosing their backend."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends import MAX_NODES, choose
from amgn_kernels.edges import MAX_RELATIONS

_BITS = frozenset(range(MAX_RELATIONS))


def check_relations(relations: tuple[int, ...]) -> None:
    if not relations or len(_BITS & frozenset(relations)) != len(relations):
        raise ValueError(f"relations must be 1 to 8 different bit numbers from 0 to 7, got {relations}")


def check_edges(edges: Tensor, graphs: int, count: int) -> None:
    if edges.dtype != torch.uint8 or edges.shape != (graphs, count, count):
        raise ValueError(
            f"edges must be a uint8 bitmask of shape {(graphs, count, count)}, got {edges.dtype} "
            f"{tuple(edges.shape)}. Make one with pack_edge_types, pack_masks or pack_edge_index."
        )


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


def choose_backend(backend: str, device: torch.device, dtype: torch.dtype, count: int) -> str:
    """The backend that runs a bitmask op on graphs of `count` nodes."""
    # A branch, so that torch.compile guards a symbolic size and passes a plain bool.
    if count > MAX_NODES:
        return choose(backend, device, dtype, True)
    return choose(backend, device, dtype, False)
