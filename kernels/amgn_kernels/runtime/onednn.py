"""Matrix products through oneDNN, which on AMD processors is twice as fast as torch's default, MKL.

torch has no public call for these, so its private operators are used here and nowhere else.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_TYPICAL_ROWS = 1024  # oneDNN chooses a weight's layout for a number of rows, and it serves any other.


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(M, I) rows and an (O, I) weight, which may be a transposed view -> (M, O), with no gradient."""
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def packed_product(weight: Tensor, bias: Tensor | None, *, gelu: bool = False) -> Callable[[Tensor], Tensor]:
    """Pack an (O, I) weight once. Returns its linear layer for (..., I) inputs, with any GELU fused."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    after: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, *after)


def int8_product(weight: Tensor, scale: Tensor) -> Callable[[Tensor], Tensor]:
    """Pack an (O, I) int8 weight with an (O,) scale. Returns its float32 product with (M, I) uint8 rows."""
    packed, zero = torch.ops.onednn.qlinear_prepack(weight, None), torch.zeros(len(weight), dtype=torch.long)
    return lambda rows: torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, 0, packed, scale, zero, None, 1.0, 0, torch.float32, "none", [], ""
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight, None if bias is None else bias.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        multiply = linear if torch.is_grad_enabled() else product
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            multiply(grad, weight.T) if for_rows else None,
            multiply(grad.T, rows.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def applies(inputs: Tensor, weight: Tensor) -> bool:
    """Whether `linear` differs from `F.linear`. In 16 bits torch uses oneDNN already."""
    return (
        inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.numel() * weight.numel() > 0
        and torch.backends.mkldnn.is_available()
        and not torch.is_autocast_enabled("cpu")
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of (..., I) inputs, an (O, I) weight and an (O,) bias, with its gradients."""
    if not applies(inputs, weight):
        return F.linear(inputs, weight, bias)
    if inputs.ndim == 2:
        return _Linear.apply(inputs, weight, bias)
    return _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias).view(*inputs.shape[:-1], -1)
