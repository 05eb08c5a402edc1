"""Several linear layers on one input as one product. On a GPU, small layers are bound by their launches."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.runtime.arguments import cast


class JoinedProjection(torch.autograd.Function):
    """`apply(x, *weights, *biases)`. Plain autograd would give an unused layer zeros, and not None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        ctx.save_for_backward(x, *weights)
        ctx.set_materialize_grads(False)
        bias = None
        if any(own is not None for own in biases):
            pairs = zip(weights, biases, strict=True)
            bias = torch.cat([weight.new_zeros(len(weight)) if own is None else own for weight, own in pairs])
        return F.linear(x, torch.cat(weights), bias).split([len(weight) for weight in weights], 1)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        used = {k: grad for k, grad in enumerate(upstream) if grad is not None}
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if not used:
            return tuple(grads)
        grad, sizes = torch.cat(list(used.values()), 1), [len(weights[k]) for k in used]
        if ctx.needs_input_grad[0]:
            grads[0] = grad @ cast(torch.cat([weights[k] for k in used]), grad.dtype)
        for first in (1, 1 + len(weights)):
            if any(ctx.needs_input_grad[first + k] for k in used):
                joined = grad.T @ cast(x, grad.dtype) if first == 1 else grad.sum(0)
                for k, part in zip(used, cast(joined, weights[0].dtype).split(sizes), strict=True):
                    grads[first + k] = part if ctx.needs_input_grad[first + k] else None
        return tuple(grads)
