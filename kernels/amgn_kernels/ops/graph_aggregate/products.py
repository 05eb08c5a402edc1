"""The dot product of the rows at each edge's two ends. An edge weight's gradient is the same pass."""

from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends import serves
from amgn_kernels.ops.graph_aggregate.arguments import AggregateOptions, Operands
from amgn_kernels.ops.graph_aggregate.autograd import Passes
from amgn_kernels.runtime.fallback import needs_reference, reference_gradients
from amgn_kernels.runtime.torch_private import is_traced


def _reference(first: Tensor, second: Tensor, ends: Tensor) -> Tensor:
    dtype = torch.promote_types(first.dtype, torch.float32)
    return (first.to(dtype).index_select(0, ends[0]) * second.to(dtype).index_select(0, ends[1])).sum(1)


class _EdgeProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, ends: Tensor, backend: str) -> Tensor:
        operands = Operands(first[None], grad_out=second[None])
        ctx.passes = Passes(operands, ends, None, None, AggregateOptions(len(second)), backend)
        ctx.save_for_backward(first, second)
        return ctx.passes("edge_weight", operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (first, second), passes, wanted = ctx.saved_tensors, ctx.passes, ctx.needs_input_grad[:2]
        if needs_reference(grad):
            grads = reference_gradients(
                "hop_update",
                lambda one, other: [_reference(one, other, passes.edges.ends)],
                (first, second),
                wanted,
                [grad],
            )
        else:
            operands = Operands(first[None], None, grad, second[None])
            grads = [
                passes(part, operands)[0] if want else None
                for part, want in zip(("value", "out"), wanted, strict=True)
            ]
        return *grads, None, None


def edge_products(first: Tensor, second: Tensor, ends: Tensor, backend: str) -> Tensor:
    """first[ends[0]] . second[ends[1]] in at least float32, of (rows, width) tensors, on a chosen backend."""
    if backend == "reference" or is_traced(first) or not serves(backend, "graph_aggregate"):
        return _reference(first, second, ends)
    return _EdgeProducts.apply(first, second, ends, backend)
