"""graph_attention in Triton. Each kernel writes either edges or nodes, so none needs atomics.

Scalars of edges are (edges, HEADS), in the caller's order. `own` and `other` are matrices read at the two
ends of an edge, and its term comes from a table, by itself, by type or by features. An argument that a call
lacks is None.
"""

import triton
import triton.language as tl

from amgn_kernels.backends.triton.pieces import kept, reciprocal

MAX, SUM, EXP_SUM, WEIGHTED_SUM, GATV2_INPUT, GATV2_WEIGHT = (tl.constexpr(code) for code in range(6))

_LOWEST = tl.constexpr(-3.4028234663852886e38)  # A finite maximum leaves zeros where every score is -inf.

# Neither a graph's size nor where its indices lie in memory may cause another compilation.
_kernel = triton.jit(
    do_not_specialize=["edges", "nodes", "first", "replaced_loops", "threshold"],
    do_not_specialize_on_alignment=[
        f"{name}_ptr" for name in ("starts", "order", "node", "own_node", "other_node", "owner")
    ],
)


@triton.jit
def _load_rows(
    matrix_ptr: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    offsets = rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return tl.load(matrix_ptr + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def _gather(
    matrix_ptr: tl.tensor,
    stride: tl.tensor,
    node_ptr: tl.tensor,
    edge: tl.tensor,
    valid: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """The rows at one end of these edges."""
    return _load_rows(matrix_ptr, stride, tl.load(node_ptr + edge, valid, other=0), columns, mask)


@triton.jit
def _add_term(
    rows: tl.tensor,
    table_ptr: tl.tensor,
    type_ptr: tl.tensor,
    attr_ptr: tl.tensor,
    edge: tl.tensor,
    valid: tl.tensor,
    columns: tl.tensor,
    in_row: tl.tensor,
    WIDTH: tl.constexpr,
    EDGE_DIM: tl.constexpr,
) -> tl.tensor:
    """rows + table[edge], table[type[edge]] or attr[edge] @ table."""
    if table_ptr is not None:
        mask = valid[:, None] & in_row[None, :]
        if attr_ptr is not None:
            term = tl.zeros_like(rows)
            for d in range(EDGE_DIM):
                feature = tl.load(attr_ptr + edge * EDGE_DIM + d, valid, other=0.0).to(tl.float32)
                term += (
                    feature[:, None]
                    * tl.load(table_ptr + d * WIDTH + columns, in_row, other=0.0).to(tl.float32)[None, :]
                )
        elif type_ptr is not None:
            term = _gather(table_ptr, WIDTH, type_ptr, edge, valid, columns, mask)
        else:
            term = _load_rows(table_ptr, WIDTH, edge, columns, mask)
        rows += term
    return rows


@triton.jit
def _edge_block(edges: tl.tensor, BLOCK_E: tl.constexpr) -> tuple:
    edge = tl.program_id(0).to(tl.int64) * BLOCK_E + tl.arange(0, BLOCK_E)
    return edge, edge < edges


@triton.jit
def _head_block(edges: tl.tensor, HEADS: tl.constexpr, BLOCK_E: tl.constexpr) -> tuple:
    """Consecutive (edge, head) scalars: their offsets, edges, heads and mask."""
    at, valid = _edge_block(edges.to(tl.int64) * HEADS, BLOCK_E)
    return at, at // HEADS, at % HEADS, valid


@triton.jit
def _at_node(
    scalars_ptr: tl.tensor,
    stride: tl.tensor,
    node_ptr: tl.tensor,
    edge: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
) -> tl.tensor:
    node = tl.load(node_ptr + edge, valid, other=0).to(tl.int64)
    return tl.load(scalars_ptr + node * stride + head, valid, other=0.0).to(tl.float32)


@triton.jit
def _additive_sum(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    owner_ptr: tl.tensor,
    other_node_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    at: tl.tensor,
    edge: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    total = _at_node(query_ptr, HEADS, owner_ptr, edge, head, valid) + _at_node(
        key_ptr, HEADS, other_node_ptr, edge, head, valid
    )
    if bias_ptr is not None:
        total += tl.load(bias_ptr + at, valid, other=0.0).to(tl.float32)
    return total


@triton.jit
def _rescale(
    scalars: tl.tensor,
    seed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    edge: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
) -> tl.tensor:
    """Applies dropout and edge_scale."""
    if seed_ptr is not None:
        scalars *= tl.where(kept(seed_ptr, head, edge, 0, 0, threshold), keep_scale, 0.0)
    if scale_ptr is not None:
        scalars *= tl.load(scale_ptr + edge, valid, other=0.0).to(tl.float32)
    return scalars


@_kernel
def edge_products(
    out_ptr: tl.tensor,
    own_ptr: tl.tensor,
    own_stride: tl.tensor,
    own_node_ptr: tl.tensor,
    other_ptr: tl.tensor,
    other_stride: tl.tensor,
    other_node_ptr: tl.tensor,
    table_ptr: tl.tensor,
    type_ptr: tl.tensor,
    attr_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    edges: tl.tensor,
    slope: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EDGE_DIM: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """out[edge, head] = own . (other + term), or with a weight, weight . LeakyReLU(own + other + term)."""
    # The heads of one block of edges run side by side, so that they share cache lines.
    edge = (tl.program_id(0) // HEADS).to(tl.int64) * BLOCK_E + tl.arange(0, BLOCK_E)
    head, valid = tl.program_id(0) % HEADS, edge < edges
    sums = tl.zeros((BLOCK_E, BLOCK_C), tl.float32)
    for start in range(0, DIM, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        columns, in_row = head * DIM + channels, channels < DIM
        mask = valid[:, None] & in_row[None, :]
        own = _gather(own_ptr, own_stride, own_node_ptr, edge, valid, columns, mask)
        other = _gather(other_ptr, other_stride, other_node_ptr, edge, valid, columns, mask)
        if weight_ptr is not None:
            other += own
        other = _add_term(
            other, table_ptr, type_ptr, attr_ptr, edge, valid, columns, in_row, HEADS * DIM, EDGE_DIM
        )
        if weight_ptr is not None:
            weight = tl.load(weight_ptr + columns, in_row, other=0.0).to(tl.float32)
            sums += weight[None, :] * tl.where(other > 0, other, other * slope)
        else:
            sums += own * other
    tl.store(out_ptr + edge * HEADS + head, tl.sum(sums, 1), valid)


@_kernel
def finish_scores(
    scores_ptr: tl.tensor,
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    owner_ptr: tl.tensor,
    other_node_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    edges: tl.tensor,
    replaced_loops: tl.tensor,
    slope: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """scores = LeakyReLU(query + key + bias), or with no query, scores * scale + bias; -inf if replaced."""
    at, edge, head, valid = _head_block(edges, HEADS, BLOCK_E)
    if query_ptr is not None:
        scores = _additive_sum(
            query_ptr, key_ptr, owner_ptr, other_node_ptr, bias_ptr, at, edge, head, valid, HEADS
        )
        scores = tl.where(scores > 0, scores, scores * slope)
    else:
        scores = tl.load(scores_ptr + at, valid, other=0.0) * scale
        if bias_ptr is not None:
            scores += tl.load(bias_ptr + at, valid, other=0.0).to(tl.float32)
    given = edge < replaced_loops
    is_loop = tl.load(owner_ptr + edge, given, other=0) == tl.load(other_node_ptr + edge, given, other=1)
    tl.store(scores_ptr + at, tl.where(is_loop, float("-inf"), scores), valid)


@_kernel
def normalize(
    weights_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    total_ptr: tl.tensor,
    owner_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    edges: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """Replaces scores by exp(score - largest) / total. `coefficients` adds dropout and edge_scale."""
    at, edge, head, valid = _head_block(edges, HEADS, BLOCK_E)
    shifted = tl.load(weights_ptr + at, valid, other=0.0) - _at_node(
        largest_ptr, HEADS, owner_ptr, edge, head, valid
    )
    weights = tl.exp(shifted) * reciprocal(_at_node(total_ptr, HEADS, owner_ptr, edge, head, valid))
    tl.store(weights_ptr + at, weights, valid)
    if coefficients_ptr is not None:
        tl.store(
            coefficients_ptr + at,
            _rescale(weights, seed_ptr, scale_ptr, edge, head, valid, threshold, keep_scale),
            valid,
        )


@_kernel
def weigh_gradients(
    grads_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    direct_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    edges: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """Replaces the coefficients' gradients by weight * its gradient, and remakes the coefficients."""
    at, edge, head, valid = _head_block(edges, HEADS, BLOCK_E)
    weights = tl.load(weights_ptr + at, valid, other=0.0)
    coefficients = _rescale(weights, seed_ptr, scale_ptr, edge, head, valid, threshold, keep_scale)
    grads = tl.load(grads_ptr + at, valid, other=0.0) * coefficients
    if direct_ptr is not None:
        grads += tl.load(direct_ptr + at, valid, other=0.0).to(tl.float32) * weights
    tl.store(grads_ptr + at, grads, valid)
    if coefficients_ptr is not None:
        tl.store(coefficients_ptr + at, coefficients, valid)


@_kernel
def score_gradients(
    grads_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    total_ptr: tl.tensor,
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    owner_ptr: tl.tensor,
    other_node_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    edges: tl.tensor,
    slope: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """grads = (grads - weight * total), the scores' gradient, times the scale or the LeakyReLU's slope."""
    at, edge, head, valid = _head_block(edges, HEADS, BLOCK_E)
    total = _at_node(total_ptr, HEADS, owner_ptr, edge, head, valid)
    grads = tl.load(grads_ptr + at, valid, other=0.0) - tl.load(weights_ptr + at, valid, other=0.0) * total
    if query_ptr is not None:
        inside = _additive_sum(
            query_ptr, key_ptr, owner_ptr, other_node_ptr, bias_ptr, at, edge, head, valid, HEADS
        )
        grads = tl.where(inside > 0, grads, grads * slope)
    if grad_bias_ptr is not None:
        tl.store(grad_bias_ptr + at, grads, valid)
    tl.store(grads_ptr + at, grads * scale, valid)


@triton.jit
def _combine(totals: tl.tensor, more: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return tl.maximum(totals, more) if KIND == MAX else totals + more


@_kernel
def reduce_edges(
    out_ptr: tl.tensor,
    spare_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    node_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    own_ptr: tl.tensor,
    own_stride: tl.tensor,
    other_ptr: tl.tensor,
    other_stride: tl.tensor,
    other_node_ptr: tl.tensor,
    table_ptr: tl.tensor,
    type_ptr: tl.tensor,
    attr_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    slope: tl.tensor,
    KIND: tl.constexpr,
    SPARE: tl.constexpr,
    ADD: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EDGE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Reduces each node's edges. With s an edge's scalar and z = own + other + term, it takes by KIND:

        MAX, SUM: s                EXP_SUM: exp(s - own)                WEIGHTED_SUM: s (other + term)
        GATV2_INPUT: s weight LeakyReLU'(z)                             GATV2_WEIGHT: s LeakyReLU(z)

    The sorted edges are cut into windows, so that no program walks a whole hub. A first launch, with SPARE,
    reduces in each window the edges of a node that began in an earlier one. The second joins those to the
    rest.
    """
    WIDTH: tl.constexpr = HEADS * DIM
    START: tl.constexpr = _LOWEST if KIND == MAX else 0.0
    columns = tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)
    in_row = columns < WIDTH
    lane = tl.arange(0, BLOCK_N * BLOCK_E)  # BLOCK_E lanes share each node or window.
    row = tl.program_id(0).to(tl.int64) * BLOCK_N + lane // BLOCK_E
    if SPARE:
        begin = row * WINDOW
        real = begin < edges
        node = tl.load(node_ptr + tl.load(order_ptr + begin, real, other=0), real, other=0).to(tl.int64)
        real &= tl.load(starts_ptr + node, real, other=0) < begin
    else:
        node, real = row, row < nodes
        begin = tl.load(starts_ptr + node, real, other=0).to(tl.int64)
    last = tl.load(starts_ptr + node + 1, real, other=0).to(tl.int64)
    end = tl.minimum(last, (begin // WINDOW + 1) * WINDOW)

    if own_ptr is not None:
        own = _load_rows(own_ptr, own_stride, node, columns, real[:, None] & in_row[None, :])
    totals = tl.full((BLOCK_N * BLOCK_E, BLOCK_W), START, tl.float32)
    position = begin + lane % BLOCK_E
    steps = tl.max(end - begin)
    while steps > 0:
        valid = position < end
        mask = valid[:, None] & in_row[None, :]
        edge = tl.load(order_ptr + position, valid, other=0).to(tl.int64)
        part = _load_rows(scalars_ptr, HEADS, edge, columns // DIM, mask)
        if KIND == EXP_SUM:
            part = tl.exp(tl.where(mask, part - own, 0.0))
        if other_ptr is not None:
            z = _gather(other_ptr, other_stride, other_node_ptr, edge, valid, columns, mask)
            if KIND != WEIGHTED_SUM:
                z += own
            z = _add_term(z, table_ptr, type_ptr, attr_ptr, edge, valid, columns, in_row, WIDTH, EDGE_DIM)
            if KIND != WEIGHTED_SUM:
                part = tl.where(z > 0, part, part * slope)
            if KIND != GATV2_INPUT:
                part *= z
        totals = _combine(totals, tl.where(mask, part, START), KIND)
        position += BLOCK_E
        steps -= BLOCK_E

    if not SPARE and spare_ptr is not None:
        window = begin // WINDOW + 1 + lane % BLOCK_E
        while tl.max(last - window * WINDOW) > 0:
            mask = (window * WINDOW < last)[:, None] & in_row[None, :]
            totals = _combine(
                totals, tl.where(mask, _load_rows(spare_ptr, WIDTH, window, columns, mask), START), KIND
            )
            window += BLOCK_E

    lanes = tl.reshape(totals, (BLOCK_N, BLOCK_E, BLOCK_W))
    result = tl.max(lanes, 1) if KIND == MAX else tl.sum(lanes, 1)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = rows[:, None] * WIDTH + columns[None, :]
    if SPARE:
        tl.store(spare_ptr + offsets, result, (rows * WINDOW < edges)[:, None] & in_row[None, :])
    else:
        inside = (rows < nodes)[:, None] & in_row[None, :]
        if KIND == GATV2_INPUT:
            result *= tl.load(weight_ptr + columns, in_row, other=0.0).to(tl.float32)[None, :]
        if ADD:
            result += tl.load(out_ptr + offsets, inside, other=0.0)
        tl.store(out_ptr + offsets, result.to(out_ptr.dtype.element_ty), inside)


@_kernel
def term_gradients(
    out_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    own_ptr: tl.tensor,
    own_stride: tl.tensor,
    own_node_ptr: tl.tensor,
    other_ptr: tl.tensor,
    other_stride: tl.tensor,
    other_node_ptr: tl.tensor,
    table_ptr: tl.tensor,
    type_ptr: tl.tensor,
    attr_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    first: tl.tensor,
    edges: tl.tensor,
    slope: tl.tensor,
    ADD: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EDGE_DIM: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """From edge `first` on, out = s own, or with a weight, s weight LeakyReLU'(own + other + term)."""
    WIDTH: tl.constexpr = HEADS * DIM
    row, valid = _edge_block(edges, BLOCK_E)
    edge, columns = first + row, tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)
    in_row = columns < WIDTH
    mask = valid[:, None] & in_row[None, :]
    factor = _gather(own_ptr, own_stride, own_node_ptr, edge, valid, columns, mask)
    if weight_ptr is not None:
        z = _gather(other_ptr, other_stride, other_node_ptr, edge, valid, columns, mask) + factor
        z = _add_term(z, table_ptr, type_ptr, attr_ptr, edge, valid, columns, in_row, WIDTH, EDGE_DIM)
        factor = tl.load(weight_ptr + columns, in_row, other=0.0).to(tl.float32)[None, :] * tl.where(
            z > 0, 1.0, slope
        )
    grads = _load_rows(scalars_ptr, HEADS, edge, columns // DIM, mask) * factor
    offsets = row[:, None] * WIDTH + columns[None, :]
    if ADD:
        grads += tl.load(out_ptr + offsets, mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + offsets, grads.to(out_ptr.dtype.element_ty), mask)
