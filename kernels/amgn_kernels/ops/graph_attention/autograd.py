"""Running `graph_attention` on a backend, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends import kernels
from amgn_kernels.ops.graph_attention import reference
from amgn_kernels.ops.graph_attention.arguments import (
    DIFFERENTIABLE,
    Gradients,
    GraphOptions,
    Operands,
    node_counts,
)
from amgn_kernels.ops.graph_attention.sorted_edges import edges_on
from amgn_kernels.runtime.fallback import needs_reference, reference_gradients

UNWANTED = -1  # The target of an operand that needs no gradient.


def gradient_targets(operands: Operands) -> list[int]:
    """For each operand that needs a gradient, the first that is the same tensor in a like role."""
    query, key, value, _, _, edge_key, edge_value = operands[:7]
    same = [
        0,
        0 if key is query else 1,
        0 if value is query else 1 if value is key else 2,
        *range(3, DIFFERENTIABLE),
    ]
    if edge_value is edge_key:
        same[6] = 5
    return [
        target if tensor is not None and tensor.requires_grad else UNWANTED
        for target, tensor in zip(same, operands[:DIFFERENTIABLE], strict=True)
    ]


def backend_module(backend: str) -> Any:
    return kernels(backend, "graph_attention")


def edges_for(
    operands: Operands, edge_index: Tensor, packed: Tensor | None, options: GraphOptions, backend: str
) -> Any:
    return edges_on(backend_module(backend), edge_index, node_counts(operands, options), packed)


def new_results(operands: Operands, edges: int, options: GraphOptions) -> tuple[Tensor, Tensor]:
    value = operands.value
    out = value.new_zeros(node_counts(operands, options)[1], value.shape[1])
    return out, value.new_empty((edges, options.heads), dtype=torch.float32)


def run_forward(
    operands: Operands, edges: Any, options: GraphOptions, backend: str, with_weights: bool = True
) -> tuple[Tensor, Tensor]:
    if not edges.count:
        return new_results(operands, 0, options)
    return backend_module(backend).graph_forward(operands, edges, options, with_weights)


def reached_targets(operands: Operands, targets: Sequence[int], grad_out: Tensor | None) -> Sequence[int]:
    """A loss on the weights alone does not reach what only the messages use, which then gets no gradient."""
    if grad_out is not None:
        return targets
    for_messages = {2, 6, 8} if operands.edge_key is not None else {2, 6, 7, 8}
    return [UNWANTED if target in for_messages else target for target in targets]


def new_gradients(operands: Operands, targets: Sequence[int]) -> dict[int, Tensor]:
    """Float32 buffers, by operand. Terms with a row for each edge keep their dtype, for they are large."""
    per_edge = operands.edge_type is None and operands.edge_attr is None
    term = operands.edge_value if operands.edge_key is None else operands.edge_key
    grads = {}
    for number, target in enumerate(targets):
        if number == target:
            like: Any = operands[number]
            dtype = term.dtype if term is not None and per_edge and number in (5, 6) else torch.float32
            grads[number] = like.new_empty(like.shape, dtype=dtype)
    return grads


def run_backward(
    upstream: Sequence[Tensor | None],
    weights: Tensor,
    operands: Operands,
    edges: Any,
    options: GraphOptions,
    targets: Sequence[int],
    backend: str,
) -> dict[int, Tensor]:
    grads = new_gradients(operands, targets)
    if not edges.count:
        return {number: grad.zero_() for number, grad in grads.items()}
    grad_out = new_results(operands, 0, options)[0] if upstream[0] is None else upstream[0]
    buffers = Gradients(*map(grads.get, targets))
    backend_module(backend).graph_backward(grad_out, upstream[1], weights, operands, edges, options, buffers)
    return grads


def slow_gradients(
    upstream: Sequence[Tensor | None],
    operands: Operands,
    ends: Tensor,
    options: GraphOptions,
    targets: Sequence[int],
) -> list[Tensor | None]:
    loops = node_counts(operands, options)[2]
    wanted = [target != UNWANTED for target in targets] + [False] * (len(operands) - DIFFERENTIABLE)
    return reference_gradients(
        "graph_attention",
        lambda *tensors: reference.graph_attention(Operands(*tensors), ends, loops, options),
        operands,
        wanted,
        upstream,
    )


def restore_sharing(saved: Sequence[Any], targets: Sequence[int]) -> Operands:
    """Saving for backward, or a compiler, may turn one tensor into several objects."""
    shared = [saved[number if target == UNWANTED else target] for number, target in enumerate(targets)]
    return Operands(*shared, *saved[DIFFERENTIABLE:])


class GraphAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.call = args
        edges, options, _, backend = ctx.call
        out, weights = run_forward(Operands(*tensors), edges, options, backend)
        ctx.save_for_backward(weights, *tensors)
        ctx.set_materialize_grads(False)
        return out, weights

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        edges, options, targets, backend = ctx.call
        weights, *saved = ctx.saved_tensors
        operands = restore_sharing(saved, targets)
        if upstream[0] is None and upstream[1] is None:
            return (None,) * (len(operands) + 1)
        if needs_reference(*upstream):
            return *slow_gradients(upstream, operands, edges.ends, options, targets), None
        targets = reached_targets(operands, targets, upstream[0])
        grads = run_backward(upstream, weights, operands, edges, options, targets, backend)
        return *map(grads.get, range(len(operands))), None
