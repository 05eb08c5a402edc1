"""A cheaper backward pass through the frozen layers beneath adapters, on a CPU. The forward pass is exact."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn.nn.precision import Int8Linear


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: nn.Linear, transposed: Int8Linear, inputs: Tensor) -> Tensor:
        ctx.transposed = transposed
        return F.linear(inputs, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transposed(grad)


def use_int8_backward(encoder: nn.Module) -> None:
    """Change each frozen float32 linear layer in place. Gradients then have an error of a few percent."""
    for layer in encoder.modules():
        if type(layer) is nn.Linear and not any(p.requires_grad for p in layer.parameters()):
            transposed = nn.Linear(layer.out_features, layer.in_features, bias=False, device="meta")
            transposed.weight = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)
            layer.forward = partial(_FrozenLinear.apply, layer, Int8Linear(transposed))  # type: ignore[method-assign]
