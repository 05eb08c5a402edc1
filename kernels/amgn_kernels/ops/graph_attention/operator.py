"""`graph_attention` as a torch operator, which is how compilers and tracers see it.

Compiled code reuses buffers without counting versions. The C++ backend compares values, so it can still look
its sorted edges up. Triton cannot without waiting, so its edges are sorted by an operator, into `packed`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.ops.graph_attention import reference
from amgn_kernels.ops.graph_attention.arguments import DIFFERENTIABLE, GraphOptions, Operands, node_counts
from amgn_kernels.ops.graph_attention.autograd import (
    UNWANTED,
    backend_module,
    edges_for,
    new_gradients,
    new_results,
    reached_targets,
    restore_sharing,
    run_backward,
    run_forward,
    slow_gradients,
)
from amgn_kernels.runtime.fallback import needs_reference
from amgn_kernels.runtime.library import define

_ARGUMENTS = (
    ", ".join(f"Tensor{'?' * (name in Operands._field_defaults)} {name}" for name in Operands._fields)
    + ", Tensor edge_index, Tensor? packed, str score, int heads, bool by_sender, str self_loops"
    + ", float slope, float scale, float dropout, int[] targets, str backend"
)


def _unpack(args: Sequence[Any]) -> tuple[Operands, Tensor, Tensor | None, GraphOptions, list[int], str]:
    count = len(Operands._fields)
    edge_index, packed, *options, targets, backend = args[count:]
    return (
        restore_sharing(args[:count], targets),
        edge_index,
        packed,
        GraphOptions(*options),
        targets,
        backend,
    )


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    operands, edge_index, packed, options, _, backend = _unpack(args)
    return run_forward(operands, edges_for(operands, edge_index, packed, options, backend), options, backend)


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    operands, edge_index, _, options, _, _ = _unpack(args)
    return new_results(operands, edge_index.shape[1] + node_counts(operands, options)[2], options)


def _run_backward(
    grad_out: Tensor | None, grad_weights: Tensor | None, weights: Tensor, *args: Any
) -> list[Tensor]:
    operands, edge_index, packed, options, targets, backend = _unpack(args)
    edges = edges_for(operands, edge_index, packed, options, backend)
    return list(
        run_backward((grad_out, grad_weights), weights, operands, edges, options, targets, backend).values()
    )


def _fake_backward(
    grad_out: Tensor | None, grad_weights: Tensor | None, weights: Tensor, *args: Any
) -> list[Tensor]:
    operands, *_, targets, _ = _unpack(args)
    return list(new_gradients(operands, targets).values())


def _sort(edge_index: Tensor, *counts: int) -> Tensor:
    return backend_module("triton").pack(backend_module("triton").Edges(edge_index, *counts))


def _fake_sort(edge_index: Tensor, senders: int, receivers: int, loops: int) -> Tensor:
    return edge_index.new_empty(
        4 * (edge_index.shape[1] + loops) + senders + receivers + 2, dtype=torch.int32
    )


sort_op = define(
    "sort_edges",
    "(Tensor edge_index, SymInt senders, SymInt receivers, SymInt loops) -> Tensor",
    _sort,
    _fake_sort,
)
attention_op = define("graph_attention", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _run, _fake)
_backward_op = define(
    "graph_attention_backward",
    f"(Tensor? grad_out, Tensor? grad_weights, Tensor weights, {_ARGUMENTS}) -> Tensor[]",
    _run_backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    tensors = len(Operands._fields) + 2
    ctx.save_for_backward(output[1], *inputs[:tensors])
    ctx.constants = inputs[tensors:]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    weights, *tensors = ctx.saved_tensors
    args = [*tensors, *ctx.constants]
    # A graph that was traced without gradients may be run with them.
    needed = ctx.needs_input_grad[:DIFFERENTIABLE]
    targets = args[-2] = [
        UNWANTED if not need else number if target == UNWANTED else target
        for number, (target, need) in enumerate(zip(args[-2], needed, strict=True))
    ]
    if needs_reference(*upstream):
        operands, edge_index, _, options, _, _ = _unpack(args)
        ends = reference.with_self_loops(edge_index.long(), node_counts(operands, options)[2])
        return *slow_gradients(upstream, operands, ends, options, targets), *[None] * (
            len(args) - len(operands)
        )
    targets = args[-2] = list(reached_targets(Operands(*tensors[:-2]), targets, upstream[0]))
    numbers = [number for number, target in enumerate(targets) if number == target]
    grads = dict(zip(numbers, _backward_op(*upstream, weights, *args), strict=True))
    return tuple(map(grads.get, range(len(args))))


torch.library.register_autograd(attention_op, _gradients, setup_context=_save)
