"""Running `graph_aggregate` on a backend: eagerly, and as the torch operator that compilers see."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends import kernels
from amgn_kernels.ops.graph_aggregate import reference
from amgn_kernels.ops.graph_aggregate.arguments import (
    GRADIENTS,
    AggregateOptions,
    Operands,
    new_result,
    node_counts,
)
from amgn_kernels.ops.graph_attention.sorted_edges import edges_on
from amgn_kernels.runtime.fallback import needs_reference, reference_gradients
from amgn_kernels.runtime.library import define


class Passes:
    """A call's checked and sorted edges. Calling it with one of `PARTS` and the operands gives that part."""

    def __init__(
        self,
        operands: Operands,
        edge_index: Tensor,
        edge_type: Tensor | None,
        packed: Tensor | None,
        options: AggregateOptions,
        backend: str,
    ) -> None:
        self.module, self.options, self.types = kernels(backend, "graph_aggregate"), options, None
        self.edges = edges_on(self.module, edge_index, node_counts(operands.value, options), packed)
        if edge_type is not None and operands.relation is not None:
            counts = operands.relation.shape[1], operands.relation.shape[1], 0
            # Compiled code reuses buffers without counting versions, so Triton cannot look its types up.
            self.types = (
                edges_on(self.module, edge_type, counts)
                if packed is None
                else self.module.Edges(edge_type, *counts)
            )

    def __call__(self, part: str, operands: Operands) -> Tensor:
        result = new_result(part, operands, self.edges.count, self.options)
        if not self.edges.count or not operands.value.numel():
            return result.zero_()
        self.module.aggregate_pass(part, result, operands, self.edges, self.types, self.options)
        return result


def _gradients(
    run: Callable[[str, Operands], Tensor],
    operands: Operands,
    edge_index: Tensor,
    edge_type: Tensor | None,
    options: AggregateOptions,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    grad: Any = operands.grad_out
    if needs_reference(grad):
        return reference_gradients(
            "graph_aggregate",
            lambda *leaves: [
                reference.graph_aggregate(Operands(*leaves), edge_index, edge_type, options).to(grad.dtype)
            ],
            operands[: len(GRADIENTS)],
            wanted[: len(GRADIENTS)],
            [grad],
        )
    if options.is_extreme and options.share_ties:
        operands = operands._replace(grad_out=grad / run("ties", operands).clamp(min=1))
    return [run(part, operands) if want else None for part, want in zip(GRADIENTS, wanted, strict=False)]


class GraphAggregateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, relation: Any, edge_weight: Any, passes: Passes) -> Tensor:
        out = passes("out", Operands(value, relation, edge_weight))
        ctx.save_for_backward(value, relation, edge_weight, out if passes.options.is_extreme else None)
        ctx.passes = passes
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, relation, edge_weight, out = ctx.saved_tensors
        passes, operands = ctx.passes, Operands(value, relation, edge_weight, grad, out)
        indices = passes.edges.ends, None if passes.types is None else passes.types.ends
        return *_gradients(passes, operands, *indices, passes.options, ctx.needs_input_grad), None


def _unpack(args: Sequence[Any]) -> tuple[Operands, Tensor, Any, Any, AggregateOptions, str]:
    count = len(Operands._fields)
    edge_index, edge_type, packed, *options, backend, _ = args[count:]
    return Operands(*args[:count]), edge_index, edge_type, packed, AggregateOptions(*options), backend


def _run(*args: Any) -> Tensor:
    call = _unpack(args)
    return Passes(*call)(args[-1], call[0])


def _fake(*args: Any) -> Tensor:
    operands, edge_index, _, _, options, _ = _unpack(args)
    return new_result(args[-1], operands, edge_index.shape[1], options)


aggregate_op = define(
    "graph_aggregate",
    "(Tensor value, Tensor? relation, Tensor? edge_weight, Tensor? grad_out, Tensor? out, Tensor edge_index, "
    "Tensor? edge_type, Tensor? packed, SymInt receivers, bool multiply, str reduce, bool reverse, "
    "bool share_ties, str backend, str part) -> Tensor",
    _run,
    _fake,
)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    operands, *indices, ctx.options, ctx.backend = _unpack(inputs)
    ctx.save_for_backward(*operands[: len(GRADIENTS)], output if ctx.options.is_extreme else None, *indices)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    value, relation, edge_weight, out, edge_index, edge_type, packed = ctx.saved_tensors
    rest = edge_index, edge_type, packed, *ctx.options, ctx.backend
    grads = _gradients(
        lambda part, operands: aggregate_op(*operands, *rest, part),
        Operands(value, relation, edge_weight, grad, out),
        edge_index,
        edge_type,
        ctx.options,
        ctx.needs_input_grad,
    )
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


torch.library.register_autograd(aggregate_op, _backward, setup_context=_save)
