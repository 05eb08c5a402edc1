"""graph_attention's forward pass in Triton. walk.py explains the tiles.

The "owner" of an edge is the end whose softmax it joins. Queries belong to the owners.
"""

import triton
import triton.language as tl

from amgn_kernels.backends.triton.pieces import reciprocal
from amgn_kernels.ops.graph_attention.triton.walk import (
    ADDITIVE,
    GATV2,
    count_steps,
    count_windows,
    dot,
    head_columns,
    join_lanes,
    kernel,
    leaky_slope,
    load_rows,
    load_scalars,
    load_term,
    load_weight,
    next_edges,
    next_windows,
    open_slots,
    rescale,
    store_rows,
)

_LOWEST = tl.constexpr(-3.4028234663852886e38)  # A finite maximum leaves zeros where every score is -inf.


@triton.jit
def _merge(state: tl.tuple, largest: tl.tensor, total: tl.tensor, sums: tl.tensor) -> tuple:
    """A step of the online softmax. A state is a largest score, and two sums over exp(score - largest)."""
    top = tl.maximum(state[0], largest)
    old, new = tl.exp(state[0] - top), tl.exp(largest - top)
    return top, state[1] * old + total * new, state[2] * old + sums * new


@kernel
def attend(
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    own_node_ptr: tl.tensor,
    other_node_ptr: tl.tensor,
    spare_ptr: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    key_table_ptr: tl.tensor,
    value_table_ptr: tl.tensor,
    type_ptr: tl.tensor,
    attr_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    slope: tl.tensor,
    scale: tl.tensor,
    out_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    replaced_loops: tl.tensor,
    SPARE: tl.constexpr,
    SPARE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    SCORE: tl.constexpr,
    BY_SENDER: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    EDGE_DIM: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    KEY_IS_VALUE: tl.constexpr,
    SAME_TERMS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """out[i] = sum over edges j -> i of softmax_i(score) rescale (value[j] + term), in one walk.

    For `normalize`, it can leave each edge's score, and each softmax's largest score and normalising factor.
    With BY_SENDER it does only that, since the owners are not the nodes that sum the messages.
    """
    slots = open_slots(starts_ptr, order_ptr, own_node_ptr, nodes, edges, SPARE, HEADS, WINDOW, BLOCK_N)
    slot, node, head, real, begin, _end, last = slots
    keys, values = head_columns(head, KEY_DIM, BLOCK_K), head_columns(head, VALUE_DIM, BLOCK_V)
    query = load_rows(query_ptr, QUERY_STRIDE, node, last > begin, keys)
    weight = load_weight(weight_ptr, 0, keys)
    if SCORE == ADDITIVE:
        own_score, weight = dot(query, weight), load_weight(weight_ptr, HEADS * KEY_DIM, keys)
    largest = tl.full((BLOCK_N, BLOCK_E, 1), _LOWEST, tl.float32)
    total, sums = tl.zeros_like(largest), tl.zeros((BLOCK_N, BLOCK_E, BLOCK_V), tl.float32)

    for step in range(0, count_steps(slots), BLOCK_E):
        edge, other, valid = next_edges(order_ptr, other_node_ptr, slots, step, BLOCK_E)
        key = load_rows(key_ptr, KEY_STRIDE, other, valid, keys)
        term = load_term(key_table_ptr, type_ptr, attr_ptr, edge, valid, keys, HEADS * KEY_DIM, EDGE_DIM)
        bias = load_scalars(bias_ptr, edge * HEADS + head, valid)
        if SCORE == ADDITIVE:
            score = own_score + dot(key, weight) + bias
            score *= leaky_slope(score, slope)
        elif SCORE == GATV2:
            inner = query + (key + term)
            score = dot(inner * leaky_slope(inner, slope), weight) * scale + bias
        else:
            score = dot(query, key + term) * scale + bias
        score = tl.where(valid & ((edge >= replaced_loops) | (other != node)), score, float("-inf"))
        message = 0.0
        if not BY_SENDER:
            value = key if KEY_IS_VALUE else load_rows(value_ptr, VALUE_STRIDE, other, valid, values)
            if not SAME_TERMS:
                term = load_term(
                    value_table_ptr, type_ptr, attr_ptr, edge, valid, values, HEADS * VALUE_DIM, EDGE_DIM
                )
            message = rescale(
                value + term, seed_ptr, scale_ptr, edge, head, valid, threshold, keep_scale, HEADS
            )
        if scores_ptr is not None:
            tl.store(scores_ptr + edge * HEADS + head, score, valid)
        largest, total, sums = _merge((largest, total, sums), score, 1.0, message)

    channels = tl.arange(0, BLOCK_V)[None, None, :]
    if not SPARE and spare_ptr is not None:
        for step in range(0, count_windows(slots, WINDOW), BLOCK_E):
            row, found = next_windows(slots, step, HEADS, WINDOW, BLOCK_E)
            part = spare_ptr + row * SPARE_WIDTH
            largest, total, sums = _merge(
                (largest, total, sums),
                tl.load(part + BLOCK_V, found, other=_LOWEST),
                tl.load(part + BLOCK_V + 1, found, other=0.0),
                tl.load(part + channels, found, other=0.0),
            )
    top = tl.max(largest, 1, keep_dims=True)
    share = tl.exp(largest - top)
    total, sums = tl.sum(total * share, 1, keep_dims=True), tl.sum(sums * share, 1, keep_dims=True)
    if SPARE:
        tl.store(spare_ptr + slot * SPARE_WIDTH + channels, sums, real)
        tl.store(spare_ptr + slot * SPARE_WIDTH + BLOCK_V, top, real)
        tl.store(spare_ptr + slot * SPARE_WIDTH + BLOCK_V + 1, total, real)
    else:
        if statistics_ptr is not None:
            tl.store(statistics_ptr + 2 * slot, top, real)
            tl.store(statistics_ptr + 2 * slot + 1, reciprocal(total), real)
        if not BY_SENDER:
            store_rows(out_ptr, HEADS * VALUE_DIM, node, real, values, sums * reciprocal(total), False)


@kernel
def normalize(
    weights_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    own_node_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    edges: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Replaces each score by its weight, exp(score - largest) factor. `coefficients` are those rescaled."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    edge, head = at // HEADS, at % HEADS
    valid = edge < edges
    own = 2 * (tl.load(own_node_ptr + edge, valid, other=0).to(tl.int64) * HEADS + head)
    shifted = load_scalars(weights_ptr, at, valid) - load_scalars(statistics_ptr, own, valid)
    weights = tl.exp(shifted) * load_scalars(statistics_ptr, own + 1, valid)
    tl.store(weights_ptr + at, weights, valid)
    if coefficients_ptr is not None:
        coefficients = rescale(weights, seed_ptr, scale_ptr, edge, head, valid, threshold, keep_scale, HEADS)
        tl.store(coefficients_ptr + at, coefficients, valid)


@kernel
def weighted_sum(
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    own_node_ptr: tl.tensor,
    other_node_ptr: tl.tensor,
    spare_ptr: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    out_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    type_ptr: tl.tensor,
    attr_ptr: tl.tensor,
    SPARE: tl.constexpr,
    SPARE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    ADD: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EDGE_DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out[i] = sum over the edges j - i of coefficient (rows[j] + term). Coefficients default to ones."""
    slots = open_slots(starts_ptr, order_ptr, own_node_ptr, nodes, edges, SPARE, HEADS, WINDOW, BLOCK_N)
    node, head, real = slots[1], slots[2], slots[3]
    columns, sums = head_columns(head, DIM, BLOCK), tl.zeros((BLOCK_N, BLOCK_E, BLOCK), tl.float32)
    for step in range(0, count_steps(slots), BLOCK_E):
        edge, other, valid = next_edges(order_ptr, other_node_ptr, slots, step, BLOCK_E)
        rows = load_rows(rows_ptr, STRIDE, other, valid, columns)
        rows += load_term(table_ptr, type_ptr, attr_ptr, edge, valid, columns, HEADS * DIM, EDGE_DIM)
        if coefficients_ptr is not None:
            rows *= load_scalars(coefficients_ptr, edge * HEADS + head, valid)
        sums += rows
    sums = join_lanes(
        sums, spare_ptr, slots, count_windows(slots, WINDOW), 0, SPARE_WIDTH, SPARE, HEADS, WINDOW
    )
    if not SPARE:
        store_rows(out_ptr, HEADS * DIM, node, real, columns, sums, ADD)
