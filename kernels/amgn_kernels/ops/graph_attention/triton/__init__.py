"""The host side of graph_attention in Triton. Nothing here waits for the device."""

from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends.triton.launch import launch_aligned
from amgn_kernels.backends.triton.tiles import Tile
from amgn_kernels.ops.dropout import drop_threshold, keep_scale
from amgn_kernels.ops.graph_attention.arguments import SCORES, Gradients, GraphOptions, Operands
from amgn_kernels.ops.graph_attention.sorted_edges import RECEIVER, SENDER
from amgn_kernels.ops.graph_attention.triton import backward, forward
from amgn_kernels.ops.graph_attention.triton.edges import (
    Edges,
    Grouping,
    PackedEdges,
    checked_types,
    group,
    pack,
)
from amgn_kernels.runtime.arguments import aligned

__all__ = ["Edges", "PackedEdges", "graph_backward", "graph_forward", "pack"]

WINDOW = 256  # The most edges of one node that a program walks.
MIN_CHUNK = 16_384  # Edges whose terms' gradients exist at once, unless there are more nodes than that.

TILE = Tile(0, 0, 0, warps=4, stages=1)
ELEMENTS = 1024  # In one program's tile, unless a single head is wider.
_LANES = 8  # A node's edges that are read at once.
_MOST_SLOTS = 16


def _block(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def strided_rows(tensor: Tensor) -> Tensor:
    """The kernels take any stride between rows."""
    return tensor if tensor.stride(1) == 1 and not tensor.data_ptr() % 16 else aligned(tensor)


def _aligned(tensor: Tensor | None) -> Any:
    return None if tensor is None else aligned(tensor)


def walk_nodes(
    kernel: Any,
    grouping: Grouping,
    heads: int,
    blocks: tuple[int, ...],
    args: tuple[Any, ...],
    constants: tuple[Any, ...],
) -> None:
    """Run a kernel over each node's edges. `blocks` are the widths of the sums that it keeps for a head."""
    nodes, edges = grouping.starts.shape[0] - 1, grouping.order.shape[0]
    rows = max(ELEMENTS // max(blocks), 1)
    lanes = min(rows, _LANES)
    slots, width = min(rows // lanes, _MOST_SLOTS), _blocks(sum(blocks), 4) * 4
    tile = TILE if max(blocks) <= ELEMENTS else TILE._replace(warps=8)
    windows = _blocks(edges, WINDOW)
    spare = grouping.starts.new_empty(windows * heads, width, dtype=torch.float32) if windows > 1 else None
    for is_spare in (False,) if spare is None else (True, False):
        launch_aligned(
            kernel,
            _blocks((windows if is_spare else nodes) * heads, slots),
            tile,
            (*grouping, spare, nodes, edges, *args),
            (is_spare, width, WINDOW, slots, lanes, *constants),
        )


def _weighted_sum(
    out: Tensor,
    grouping: Grouping,
    heads: int,
    coefficients: Tensor | None,
    rows: Tensor,
    term: tuple[Any, ...] = (None, None, None),
    *,
    add: bool = False,
) -> None:
    dim, edge_dim = out.shape[1] // heads, 0 if term[2] is None else term[2].shape[1]
    constants = add, heads, dim, edge_dim, rows.stride(0), _block(dim)
    walk_nodes(
        forward.weighted_sum, grouping, heads, (_block(dim),), (out, coefficients, rows, *term), constants
    )


class _Call:
    """The arguments that the kernels of one call share. Queries belong to the `owners` of the softmax."""

    def __init__(self, operands: Operands, edges: Edges, options: GraphOptions) -> None:
        self.edges, self.options, self.heads = edges, options, options.heads
        self.owners, self.others = (SENDER, RECEIVER) if options.by_sender else (RECEIVER, SENDER)
        self.value = strided_rows(operands.value)
        self.key = self.value if operands.key is operands.value else strided_rows(operands.key)
        self.query = self.key if operands.query is operands.key else strided_rows(operands.query)
        self.weight, self.key_table = _aligned(operands.score_weight), _aligned(operands.edge_key)
        same_terms = operands.edge_key is operands.edge_value
        self.value_table = self.key_table if same_terms else _aligned(operands.edge_value)
        self.types, self.attr = operands.edge_type, _aligned(operands.edge_attr)
        if self.types is not None:
            table = self.value_table if self.key_table is None else self.key_table
            self.types = checked_types(self.types, table.shape[0])
        self.edge_dim = 0 if self.attr is None else self.attr.shape[1]
        self.rescales = operands.seed is not None or operands.edge_scale is not None
        dropout = drop_threshold(options.dropout), keep_scale(options.dropout)
        self.rescaling = operands.seed, _aligned(operands.edge_scale), *dropout

        nodes = self.query, self.key, self.value
        terms = self.key_table, self.value_table, self.types, self.attr
        scalars = self.weight, _aligned(operands.edge_bias)
        self.operands = *nodes, *scalars, *terms, *self.rescaling, options.slope, options.scale
        dims = self.key.shape[1] // self.heads, self.value.shape[1] // self.heads
        self.blocks = _block(dims[0]), _block(dims[1])
        self.constants = (
            *(SCORES.index(options.score), options.by_sender, self.heads, *dims, self.edge_dim),
            *[rows.stride(0) for rows in nodes],
            *(self.key is self.value and not options.by_sender, same_terms, *self.blocks),
        )

    def new(self, rows: int, width: int | None = None) -> Tensor:
        return self.value.new_empty(rows, width or self.heads, dtype=torch.float32)

    def walk(
        self, kernel: Any, end: int, blocks: tuple[int, ...], args: tuple[Any, ...], *constants: Any
    ) -> None:
        grouping = self.edges.grouping(end)
        walk_nodes(
            kernel, grouping, self.heads, blocks, (*self.operands, *args), (*self.constants, *constants)
        )


def graph_forward(
    operands: Operands, edges: Any, options: GraphOptions, with_weights: bool
) -> tuple[Tensor, Tensor | None]:
    call = _Call(operands, edges, options)
    out = call.value.new_empty(edges.nodes[RECEIVER], call.value.shape[1])
    weights = statistics = None
    if with_weights or options.by_sender:
        weights, statistics = call.new(edges.count), call.new(2 * edges.nodes[call.owners])
    replaced = edges.count - edges.loops if options.self_loops == "replace" else 0
    call.walk(forward.attend, call.owners, (*call.blocks, 2), (out, weights, statistics, replaced))
    if weights is None:
        return out, None
    coefficients = call.new(edges.count) if options.by_sender and call.rescales else None
    launch_aligned(
        forward.normalize,
        _blocks(edges.count * call.heads, ELEMENTS),
        TILE,
        (weights, coefficients, statistics, edges.rows[call.owners], *call.rescaling, edges.count),
        (call.heads, ELEMENTS),
    )
    if options.by_sender:
        coefficients, term = weights if coefficients is None else coefficients, (call.types, call.attr)
        _weighted_sum(
            out, edges.grouping(RECEIVER), call.heads, coefficients, call.value, (call.value_table, *term)
        )
    return out, weights


def graph_backward(
    grad_out: Tensor,
    grad_weights: Tensor | None,
    weights: Tensor,
    operands: Operands,
    edges: Any,
    options: GraphOptions,
    grads: Gradients,
) -> None:
    call, upstream, weights = _Call(operands, edges, options), strided_rows(grad_out), aligned(weights)
    additive, count = options.score == "additive", edges.count
    coefficients = call.new(count) if call.rescales else None
    passed = call.new(count), call.new(count) if additive else weights, call.new(edges.nodes[call.owners])
    grad_scores = grads.edge_bias
    if grad_scores is None and call.key_table is not None:
        grad_scores = call.new(count)
    factors = weights if coefficients is None else coefficients
    written: list[Tensor | None] = []

    def walk(kernel: Any, end: int, own: Tensor | None, weight: Tensor | None, *extra: Tensor | None) -> None:
        """From one end, whose nodes' gradient is `own`. `weight` is for its part of the score weight."""
        value = grads.value if end == SENDER else None
        parts = None if weight is None else call.new(edges.nodes[end], call.key.shape[1])
        adds = [any(grad is earlier for earlier in written) for grad in (own, value)]
        written.extend((own, value))
        args = (
            upstream,
            weights,
            coefficients if end == call.owners else factors,
            *passed,
            own,
            value,
            parts,
            *extra,
        )
        flags = upstream.stride(0), *adds, own is value and own is not None
        call.walk(kernel, end, (call.blocks[0], *call.blocks, 1), args, *flags)
        if parts is not None:
            torch.sum(parts, 0, out=weight)

    halves: Any = None, None
    if grads.score_weight is not None:
        halves = grads.score_weight.view(2, -1).unbind() if additive else (None, grads.score_weight.view(-1))
    walk(
        backward.owner_gradients,
        call.owners,
        grads.query,
        halves[0],
        _aligned(grad_weights),
        grads.edge_scale,
    )
    if any(grad is not None for grad in (*grads[1:4], grad_scores)):
        walk(backward.other_gradients, call.others, grads.key, halves[1], grad_scores)

    if call.key_table is None and call.value_table is None:
        return
    ends, terms = edges.rows, (call.types, call.attr)
    keys = call.query, ends[call.owners], call.key, ends[call.others], call.key_table, *terms, call.weight
    key_part, value_part = (
        (grad_scores, *keys, options.scale),
        (factors, upstream, ends[RECEIVER], *[None] * 6, 1.0),
    )
    if grads.edge_attr is not None:
        grads.edge_attr.zero_()
    if operands.edge_key is operands.edge_value and grads.edge_key is grads.edge_value:
        _term_gradients(call, call.key_table, [key_part, value_part], grads.edge_key, grads.edge_attr)
    else:
        _term_gradients(call, call.key_table, [key_part], grads.edge_key, grads.edge_attr)
        _term_gradients(call, call.value_table, [value_part], grads.edge_value, grads.edge_attr)


def _term_gradients(
    call: _Call, table: Tensor | None, parts: list[Any], grad_table: Tensor | None, grad_attr: Tensor | None
) -> None:
    """Sum the `parts` of each edge's gradient, a chunk of edges at a time, into the term's inputs."""
    if table is None or (grad_table is None and grad_attr is None):
        return
    edges, width = call.edges.count, table.shape[1]
    per_edge = call.types is None and call.attr is None
    chunk = edges if per_edge else max(MIN_CHUNK, *call.edges.nodes, len(table))
    block_w = min(_block(width), 128)
    block_e = ELEMENTS // block_w
    sizes = call.heads, width // call.heads, call.edge_dim, block_e, block_w
    for first in range(0, edges, chunk):
        count, span = min(chunk, edges - first), slice(first, first + chunk)
        rows: Any = grad_table if per_edge else call.new(count, width)
        for number, part in enumerate(parts):
            strides = [0 if matrix is None else matrix.stride(0) for matrix in (part[1], part[3])]
            launch_aligned(
                backward.term_gradients,
                _blocks(count, block_e) * _blocks(width, block_w),
                TILE,
                (rows, *part, call.options.slope, first, count),
                (*strides, number > 0, *sizes),
            )
        if call.types is not None and grad_table is not None:
            each = torch.arange(count, dtype=torch.int32, device=rows.device)
            by_type = group(call.types[span], each, len(grad_table))
            _weighted_sum(grad_table, by_type, call.heads, None, rows, add=first > 0)
        if call.attr is not None and grad_table is not None:
            grad_table.addmm_(call.attr[span].float().T, rows, beta=first > 0)
        if grad_attr is not None:
            grad_attr[span].addmm_(rows, table.float().T)
