"""Triton pieces for walking each node's edges.

A tile is (slots, lanes, channels). A slot is one head of one node, and its lanes take the node's edges in
turn. The sorted edges are cut into windows, so that no program walks a whole hub. Where there are several, a
first launch, with SPARE, has a slot for each head of each window. It takes the edges there of a node that
began in an earlier window, and leaves its sums in `spare`. The second launch joins them to the rest.

Scalars of edges are (edges, HEADS), in the caller's order. An argument that a call lacks is None.
"""

import triton
import triton.language as tl

from amgn_kernels.backends.triton.pieces import kept
from amgn_kernels.ops.graph_attention.arguments import SCORES

ADDITIVE, GATV2, DOT = (tl.constexpr(SCORES.index(name)) for name in ("additive", "gatv2", "dot"))

# Neither a graph's size nor where its indices lie in memory may cause another compilation.
kernel = triton.jit(
    do_not_specialize=["edges", "nodes", "first", "replaced_loops", "threshold"],
    do_not_specialize_on_alignment=["starts_ptr", "order_ptr", "own_node_ptr", "other_node_ptr", "seed_ptr"],
)


@triton.jit
def open_slots(
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    own_node_ptr: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    SPARE: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple:
    """(slot, node, head, whether it exists, and its edges' positions: first, end in this window, and end)."""
    slot = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None, None]
    if SPARE:
        begin = slot // HEADS * WINDOW
        real = begin < edges
        node = tl.load(own_node_ptr + tl.load(order_ptr + begin, real, other=0), real, other=0).to(tl.int64)
        real &= tl.load(starts_ptr + node, real, other=0) < begin
    else:
        node = slot // HEADS
        real = node < nodes
        begin = tl.load(starts_ptr + node, real, other=0).to(tl.int64)
    last = tl.load(starts_ptr + node + 1, real, other=0).to(tl.int64)
    end = tl.minimum(last, (begin // WINDOW + 1) * WINDOW)
    return slot, node, (slot % HEADS).to(tl.int32), real, begin, end, last


@triton.jit
def count_steps(slots: tl.tuple) -> tl.tensor:
    """The most edges that a slot has in its own window."""
    return tl.max(tl.maximum(slots[5] - slots[4], 0).to(tl.int32))


@triton.jit
def next_edges(
    order_ptr: tl.tensor, other_node_ptr: tl.tensor, slots: tl.tuple, step: tl.tensor, BLOCK_E: tl.constexpr
) -> tuple:
    """Each lane's edge, the node at its other end, and whether there is one."""
    position = slots[4] + step + tl.arange(0, BLOCK_E)[None, :, None]
    valid = position < slots[5]
    edge = tl.load(order_ptr + position, valid, other=0).to(tl.int64)
    return edge, tl.load(other_node_ptr + edge, valid, other=0).to(tl.int64), valid


@triton.jit
def count_windows(slots: tl.tuple, WINDOW: tl.constexpr) -> tl.tensor:
    """The most later windows that hold edges of one slot."""
    return tl.max(((slots[6] - slots[5] + WINDOW - 1) // WINDOW).to(tl.int32))


@triton.jit
def next_windows(
    slots: tl.tuple, step: tl.tensor, HEADS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_E: tl.constexpr
) -> tuple:
    """Each lane's row of `spare`, and whether there is one."""
    window = slots[4] // WINDOW + 1 + step + tl.arange(0, BLOCK_E)[None, :, None]
    return window * HEADS + slots[2], window * WINDOW < slots[6]


@triton.jit
def join_lanes(
    sums: tl.tensor,
    spare_ptr: tl.tensor,
    slots: tl.tuple,
    windows: tl.tensor,
    offset: tl.constexpr,
    SPARE_WIDTH: tl.constexpr,
    SPARE: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """Each slot's sum over its lanes and its later windows, which lie at `offset` in the rows of `spare`."""
    columns = offset + tl.arange(0, sums.shape[2])[None, None, :]
    if not SPARE and spare_ptr is not None:
        for step in range(0, windows, sums.shape[1]):
            row, valid = next_windows(slots, step, HEADS, WINDOW, sums.shape[1])
            sums += tl.load(spare_ptr + row * SPARE_WIDTH + columns, valid, other=0.0)
    total = tl.sum(sums, 1, keep_dims=True)
    if SPARE:
        tl.store(spare_ptr + slots[0] * SPARE_WIDTH + columns, total, slots[3])
    return total


@triton.jit
def head_columns(head: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Each slot's columns of a row, and which of them exist."""
    channels = tl.arange(0, BLOCK)[None, None, :]
    return head * DIM + channels, channels < DIM


@triton.jit
def load_rows(
    matrix_ptr: tl.tensor, STRIDE: tl.constexpr, row: tl.tensor, valid: tl.tensor, columns: tl.tuple
) -> tl.tensor:
    return tl.load(matrix_ptr + row * STRIDE + columns[0], valid & columns[1], other=0.0).to(tl.float32)


@triton.jit
def store_rows(
    matrix_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    row: tl.tensor,
    valid: tl.tensor,
    columns: tl.tuple,
    rows: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    if ADD:
        rows += load_rows(matrix_ptr, STRIDE, row, valid, columns)
    tl.store(matrix_ptr + row * STRIDE + columns[0], rows.to(matrix_ptr.dtype.element_ty), valid & columns[1])


@triton.jit
def load_weight(weight_ptr: tl.tensor, offset: tl.constexpr, columns: tl.tuple) -> tl.tensor:
    """A score vector, or ones."""
    if weight_ptr is None:
        weight = 1.0
    else:
        weight = tl.load(weight_ptr + offset + columns[0], columns[1], other=0.0).to(tl.float32)
    return weight


@triton.jit
def load_term(
    table_ptr: tl.tensor,
    type_ptr: tl.tensor,
    attr_ptr: tl.tensor,
    edge: tl.tensor,
    valid: tl.tensor,
    columns: tl.tuple,
    WIDTH: tl.constexpr,
    EDGE_DIM: tl.constexpr,
) -> tl.tensor:
    """table[edge], table[type[edge]], attr[edge] @ table, or zero."""
    if table_ptr is None:
        term = 0.0
    elif attr_ptr is not None:
        term = tl.zeros((edge + columns[0]).shape, tl.float32)
        for d in range(EDGE_DIM):
            feature = tl.load(attr_ptr + edge * EDGE_DIM + d, valid, other=0.0).to(tl.float32)
            term += feature * tl.load(table_ptr + d * WIDTH + columns[0], columns[1], other=0.0).to(
                tl.float32
            )
    elif type_ptr is not None:
        term = load_rows(
            table_ptr, WIDTH, tl.load(type_ptr + edge, valid, other=0).to(tl.int64), valid, columns
        )
    else:
        term = load_rows(table_ptr, WIDTH, edge, valid, columns)
    return term


@triton.jit
def load_scalars(scalars_ptr: tl.tensor, at: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Or zero."""
    return 0.0 if scalars_ptr is None else tl.load(scalars_ptr + at, valid, other=0.0).to(tl.float32)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.sum(left * right, 2, keep_dims=True)


@triton.jit
def leaky_slope(inner: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(inner > 0, 1.0, slope)


@triton.jit
def rescale(
    scalars: tl.tensor,
    seed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    edge: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Applies dropout and edge_scale. That turns a weight into its message's coefficient."""
    if seed_ptr is not None:
        scalars *= tl.where(kept(seed_ptr, head, edge, 0, 0, threshold), keep_scale, 0.0)
    if scale_ptr is not None:
        scalars *= load_scalars(scale_ptr, edge * HEADS + head, valid)
    return scalars
