"""`graph_aggregate`: its arguments are checked, and a backend is chosen."""

from typing import Literal

import torch
from torch import Tensor

from amgn_kernels.ops.graph_aggregate import reference
from amgn_kernels.ops.graph_aggregate.arguments import REDUCTIONS, AggregateOptions, Operands, node_counts
from amgn_kernels.ops.graph_aggregate.autograd import GraphAggregateFunction, Passes, aggregate_op
from amgn_kernels.ops.graph_attention.checks import check_edge_index, check_edge_type, plain
from amgn_kernels.ops.graph_attention.op import backend_for_call
from amgn_kernels.ops.graph_attention.operator import sort_op
from amgn_kernels.runtime.arguments import cast, check_shape, common_device, compute_dtype, no_autocast
from amgn_kernels.runtime.torch_private import entry_point, is_traced


@entry_point
def graph_aggregate(
    value: Tensor,
    edge_index: Tensor,
    *,
    relation: Tensor | None = None,
    edge_type: Tensor | None = None,
    edge_weight: Tensor | None = None,
    message: Literal["mul", "add"] = "mul",
    reduce: Literal["sum", "mean", "max", "min"] = "sum",
    num_receivers: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Reduce the messages of each node's incoming edges.

        out[i] = reduce over edges j -> i of edge_weight * (value[j] * relation[edge_type])

    Args:
        value: (senders, width), or (batch, senders, width) for a batch that shares the edges.
        edge_index: (2, edges), senders then receivers, as in PyG. A repeated edge counts twice.
        relation: (types, width), or (batch, types, width) with a batch. Without it, a message is `value[j]`.
        edge_type: (edges,) integers, given with `relation`.
        edge_weight: (edges,).
        message: With "add", the relation is added to the value.
        reduce: A mean divides by the number of edges, whatever their weights. Messages that tie for a maximum
            or minimum share its gradient evenly.
        num_receivers: By default, as many as there are senders.
        backend: "auto", "triton", "cpp" or "reference".

    Returns:
        (receivers, width) or (batch, receivers, width), in the dtype of `value` or of autocast. A node with
        no incoming edge gets zeros.
    """
    if message not in ("mul", "add"):
        raise ValueError(f"message must be 'mul' or 'add', got {message!r}")
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {REDUCTIONS}, got {reduce!r}")
    if value.ndim not in (2, 3):
        raise ValueError(
            f"value must have shape (senders, width) or (batch, senders, width), got {tuple(value.shape)}"
        )
    if num_receivers is not None and num_receivers < 0:
        raise ValueError(f"num_receivers must not be negative, got {num_receivers}")
    values = value if value.ndim == 3 else value[None]
    if relation is not None:
        if relation.ndim not in (2, value.ndim):
            raise ValueError(
                "relation must have shape (types, width), or (batch, types, width) if value has a batch, "
                f"got {tuple(relation.shape)}"
            )
        relation = relation if relation.ndim == 3 else relation[None]
        relation = relation.expand(values.shape[0], -1, -1) if relation.shape[0] == 1 else relation
    options = AggregateOptions(
        values.shape[1] if num_receivers is None else num_receivers, message == "mul", reduce
    )
    out = aggregate(Operands(values, relation, edge_weight), edge_index, edge_type, options, backend)
    return out if value.ndim == 3 else out.squeeze(0)


def _check(operands: Operands, edge_index: Tensor, edge_type: Tensor | None) -> torch.device:
    """Refuse every shape and dtype that would send a kernel outside a tensor."""
    value, relation, weight = operands[:3]
    check_edge_index(edge_index)
    if (relation is None) != (edge_type is None):
        raise ValueError("pass both relation and edge_type, or neither")
    if relation is not None and edge_type is not None:
        check_shape("relation", relation, (value.shape[0], relation.shape[1], value.shape[2]))
        compute_dtype("relation", relation)
        check_edge_type(edge_type, edge_index.shape[1])
    if weight is not None:
        check_shape("edge_weight", weight, (edge_index.shape[1],))
    return common_device(edge_index, *[t for t in (value, relation, weight, edge_type) if t is not None])


def aggregate(
    operands: Operands, edge_index: Tensor, edge_type: Tensor | None, options: AggregateOptions, backend: str
) -> Tensor:
    """`graph_aggregate` of a batch: (batch, receivers, width)."""
    edge_index, dtype = plain(edge_index), compute_dtype("value", operands.value)
    device = _check(operands, edge_index, edge_type)
    operands = operands._replace(value=cast(operands.value, dtype))
    backend = backend_for_call(backend, device, dtype, "graph_aggregate")
    if backend == "reference":
        with no_autocast(device):
            out = reference.graph_aggregate(operands, edge_index, edge_type, options)
    elif is_traced(operands.value):
        packed = sort_op(edge_index, *node_counts(operands.value, options)) if backend == "triton" else None
        out = aggregate_op(*operands, edge_index, edge_type, packed, *options, backend, "out")
    else:
        passes = Passes(operands, edge_index, edge_type, None, options, backend)
        out = (
            GraphAggregateFunction.apply(*operands[:3], passes)
            if torch.is_grad_enabled()
            else passes("out", operands)
        )
    return cast(out, dtype)
