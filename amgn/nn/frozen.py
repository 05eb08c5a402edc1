"""Faster passes through the frozen layers beneath adapters, on an x86 CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amgn.nn.precision import Int8Linear, PackedLinear


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: nn.Module, transposed: nn.Module, inputs: Tensor) -> Tensor:
        ctx.transposed = transposed
        return layer(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transposed(grad)


def pack_frozen_layers(encoder: nn.Module, dtype: torch.dtype, *, int8_backward: bool = False) -> None:
    """Pack each frozen linear layer for both passes, in place. Autocast would convert it for every batch.

    Args:
        dtype: Of the products: float32, or bfloat16 under autocast.
        int8_backward: Whether gradients go back in int8, with an error of a few percent.
    """
    for layer in encoder.modules():
        if type(layer) is nn.Linear and not any(p.requires_grad for p in layer.parameters()):
            transposed = nn.Linear(layer.out_features, layer.in_features, bias=False, device="meta")
            transposed.weight = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)
            backward = Int8Linear(transposed) if int8_backward else PackedLinear(transposed, dtype)
            layer.forward = partial(_FrozenLinear.apply, PackedLinear(layer, dtype), backward)  # type: ignore[method-assign]
