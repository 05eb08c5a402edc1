"""graph_aggregate in Triton, on the walk of graph_attention. Nothing here waits for the device.

A "head" of that walk is one block of columns of one item of the batch.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from amgn_kernels.backends.triton.launch import launch_aligned
from amgn_kernels.ops.graph_aggregate.arguments import PARTS, REDUCTIONS, AggregateOptions, Operands
from amgn_kernels.ops.graph_attention.triton import (
    ELEMENTS,
    TILE,
    Edges,
    PackedEdges,
    strided_rows,
    walk_nodes,
)
from amgn_kernels.ops.graph_attention.triton.walk import (
    count_steps,
    count_windows,
    join_lanes,
    load_rows,
    load_scalars,
    next_edges,
    next_windows,
    open_slots,
    store_rows,
)
from amgn_kernels.runtime.arguments import aligned

__all__ = ["Edges", "PackedEdges", "aggregate_pass"]

_OUT, _TIES, _VALUE, _RELATION, _EDGE_WEIGHT = (tl.constexpr(code) for code in range(len(PARTS)))
_SUM, _MEAN, _MAX, _MIN = (tl.constexpr(code) for code in range(len(REDUCTIONS)))
_WIDEST = 64

# Neither a graph's size, nor the batch's, nor where the indices lie in memory may cause another compilation.
_kernel = triton.jit(
    do_not_specialize=["nodes", "edges", "batch", "senders", "types", "receivers"],
    do_not_specialize_on_alignment=[
        f"{name}_ptr"
        for name in ("starts", "order", "own_node", "other_node", "sender", "receiver", "receiver_starts")
    ],
)


@triton.jit
def _terms(
    indices: tl.tuple,
    tensors: tl.tuple,
    counts: tl.tuple,
    item: tl.tensor,
    edge: tl.tensor,
    valid: tl.tensor,
    columns: tl.tuple,
    PART: tl.constexpr,
    REDUCE: tl.constexpr,
    MULTIPLY: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """What each edge adds to a part. A maximum's winners are found by computing their messages again."""
    receiver = tl.load(indices[1] + edge, valid, other=0).to(tl.int64)
    at_receiver = item * counts[2] + receiver
    sender = tl.load(indices[0] + edge, valid, other=0).to(tl.int64)
    value = load_rows(tensors[0], WIDTH, item * counts[0] + sender, valid, columns)
    message = value
    if tensors[1] is not None:
        kind = tl.load(indices[2] + edge, valid, other=0).to(tl.int64)
        relation = load_rows(tensors[1], WIDTH, item * counts[1] + kind, valid, columns)
        message = value * relation if MULTIPLY else value + relation
    weight = 1.0 if tensors[2] is None else load_scalars(tensors[2], edge, valid)
    if PART == _OUT:
        term = weight * message
    elif PART == _TIES:
        term = tl.full(message.shape, 1.0, tl.float32)
    else:
        term = load_rows(tensors[3], GRAD_STRIDE, at_receiver, valid, columns)
        term *= message if PART == _EDGE_WEIGHT else weight
        if PART != _EDGE_WEIGHT and tensors[1] is not None and MULTIPLY:
            term *= relation if PART == _VALUE else value
    if REDUCE == _MEAN:
        starts = indices[3] + receiver
        term /= (tl.load(starts + 1, valid, other=1) - tl.load(starts, valid, other=0)).to(tl.float32)
    if REDUCE >= _MAX and PART != _OUT:
        wins = weight * message == load_rows(tensors[4], WIDTH, at_receiver, valid, columns)
        term = tl.where(valid & wins, term, 0.0)
    return term


@triton.jit
def _larger(most: tl.tensor, term: tl.tensor) -> tl.tensor:
    return tl.where((term > most) | (term != term), term, most)


@_kernel
def reduce_edges(
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    own_node_ptr: tl.tensor,
    other_node_ptr: tl.tensor,
    spare_ptr: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    result_ptr: tl.tensor,
    sender_ptr: tl.tensor,
    receiver_ptr: tl.tensor,
    type_ptr: tl.tensor,
    receiver_starts_ptr: tl.tensor,
    value_ptr: tl.tensor,
    relation_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    senders: tl.tensor,
    types: tl.tensor,
    receivers: tl.tensor,
    SPARE: tl.constexpr,
    SPARE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    PART: tl.constexpr,
    REDUCE: tl.constexpr,
    MULTIPLY: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """result[item, n] = the sum of the terms of n's edges, or their maximum or minimum."""
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    COMPARES: tl.constexpr = PART == _OUT and REDUCE >= _MAX
    SIGN: tl.constexpr = -1.0 if REDUCE == _MIN else 1.0  # A minimum is the maximum of the negatives.
    heads = batch * CHUNKS
    slots = open_slots(starts_ptr, order_ptr, own_node_ptr, nodes, edges, SPARE, heads, WINDOW, BLOCK_N)
    slot, node, head, real, begin, _end, last = slots
    item, channels = (head // CHUNKS).to(tl.int64), tl.arange(0, BLOCK)[None, None, :]
    column = head % CHUNKS * BLOCK + channels
    columns = column, column < WIDTH
    totals = tl.full((BLOCK_N, BLOCK_E, BLOCK), float("-inf") if COMPARES else 0.0, tl.float32)
    for step in range(0, count_steps(slots), BLOCK_E):
        edge, _other, valid = next_edges(order_ptr, other_node_ptr, slots, step, BLOCK_E)
        term = _terms(
            (sender_ptr, receiver_ptr, type_ptr, receiver_starts_ptr),
            (value_ptr, relation_ptr, weight_ptr, grad_ptr, out_ptr),
            (senders, types, receivers),
            item,
            edge,
            valid,
            columns,
            PART,
            REDUCE,
            MULTIPLY,
            GRAD_STRIDE,
            WIDTH,
        )
        totals = _larger(totals, tl.where(valid, SIGN * term, float("-inf"))) if COMPARES else totals + term

    windows = count_windows(slots, WINDOW)
    if COMPARES:
        if not SPARE and spare_ptr is not None:
            for step in range(0, windows, BLOCK_E):
                row, found = next_windows(slots, step, heads, WINDOW, BLOCK_E)
                totals = _larger(
                    totals, tl.load(spare_ptr + row * SPARE_WIDTH + channels, found, float("-inf"))
                )
        # tl.max passes over NaN.
        total = tl.max(totals, 1, keep_dims=True)
        total += tl.sum(tl.where(totals != totals, totals, 0.0), 1, keep_dims=True)
        if SPARE:
            tl.store(spare_ptr + slot * SPARE_WIDTH + channels, total, real)
        total = tl.where(last > begin, SIGN * total, 0.0)
    else:
        total = join_lanes(totals, spare_ptr, slots, windows, 0, SPARE_WIDTH, SPARE, heads, WINDOW)
    if not SPARE:
        store_rows(result_ptr, WIDTH, item * nodes + node, real, columns, total, False)


@_kernel
def sum_columns(
    result_ptr: tl.tensor,
    sender_ptr: tl.tensor,
    receiver_ptr: tl.tensor,
    type_ptr: tl.tensor,
    receiver_starts_ptr: tl.tensor,
    value_ptr: tl.tensor,
    relation_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    senders: tl.tensor,
    types: tl.tensor,
    receivers: tl.tensor,
    edges: tl.tensor,
    BLOCK_E: tl.constexpr,
    PART: tl.constexpr,
    REDUCE: tl.constexpr,
    MULTIPLY: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """result[edge] = the sum of its terms over the batch and the columns."""
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    edge = tl.program_id(0).to(tl.int64) * BLOCK_E + tl.arange(0, BLOCK_E)[:, None]
    totals = tl.zeros((BLOCK_E, BLOCK), tl.float32)
    for head in range(batch * CHUNKS):
        column = head % CHUNKS * BLOCK + tl.arange(0, BLOCK)[None, :]
        totals += _terms(
            (sender_ptr, receiver_ptr, type_ptr, receiver_starts_ptr),
            (value_ptr, relation_ptr, weight_ptr, grad_ptr, out_ptr),
            (senders, types, receivers),
            tl.cast(head // CHUNKS, tl.int64),
            edge,
            edge < edges,
            (column, column < WIDTH),
            PART,
            REDUCE,
            MULTIPLY,
            GRAD_STRIDE,
            WIDTH,
        )
    tl.store(result_ptr + edge, tl.sum(totals, 1, keep_dims=True), edge < edges)


def _packed(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """It with contiguous rows, and how many lie between items. One item may stand for the whole batch."""
    if tensor is None:
        return None, 0
    return (aligned(tensor[0]), 0) if tensor.stride(0) == 0 else (aligned(tensor), tensor.shape[1])


def _evenly_spaced(grad: Tensor | None) -> tuple[Tensor | None, int]:
    """It with one stride between all its rows, and that stride. A part of a wider gradient needs no copy."""
    if grad is None:
        return None, 0
    rows = strided_rows(grad.flatten(0, 1))
    return rows, rows.stride(0)


def aggregate_pass(
    part: str, result: Tensor, operands: Operands, edges: Any, types: Any, options: AggregateOptions
) -> None:
    (batch, _, width), (sender, receiver) = operands.value.shape, options.ends
    (value, senders), (relation, kinds) = _packed(operands.value), _packed(operands.relation)
    grad, stride = _evenly_spaced(operands.grad_out)
    weight, out = (
        None if tensor is None else aligned(tensor) for tensor in (operands.edge_weight, operands.out)
    )
    block = min(triton.next_power_of_2(width), _WIDEST)
    args = (
        *(result, edges.rows[sender], edges.rows[receiver], None if types is None else types.rows[0]),
        edges.grouping(receiver).starts if options.reduce == "mean" else None,
        *(value, relation, weight, grad, out),
        *(batch, senders, kinds, options.receivers),
    )
    constants = PARTS.index(part), REDUCTIONS.index(options.reduce), options.multiply, stride, width, block
    if part == "edge_weight":
        lanes = ELEMENTS // block
        launch_aligned(sum_columns, -(-edges.count // lanes), TILE, (*args, edges.count), (lanes, *constants))
    else:
        own = (
            types.grouping(0)
            if part == "relation"
            else edges.grouping(sender if part == "value" else receiver)
        )
        walk_nodes(reduce_edges, own, batch * -(-width // block), (block,), args, constants)
