"""graph_attention's backward pass in Triton: a walk from each end of the edges. walk.py explains the tiles.

With w an edge's weight and p the gradient of that weight, the gradient of its score is w (p - mean), where
`mean` is the sum of w p over its softmax. Each node gathers its own gradients, so nothing is added
atomically. `grad_weight` gets a row for each node, which the host sums.
"""

import triton
import triton.language as tl

from amgn_kernels.ops.graph_attention.triton.walk import (
    ADDITIVE,
    DOT,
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
    open_slots,
    rescale,
    store_rows,
)


@triton.jit
def _store_gradients(
    grad_own_ptr: tl.tensor,
    grad_value_ptr: tl.tensor,
    slots: tl.tuple,
    own: tl.tensor,
    value: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ADD_OWN: tl.constexpr,
    ADD_VALUE: tl.constexpr,
    ONE_GRADIENT: tl.constexpr,
) -> None:
    """A node's gradient as a query or key, and as a value. With ONE_GRADIENT, they go to the same buffer."""
    if ONE_GRADIENT:
        own += value
    elif grad_value_ptr is not None:
        store_rows(grad_value_ptr, VALUE_WIDTH, slots[1], slots[3], values, value, ADD_VALUE)
    if grad_own_ptr is not None:
        store_rows(grad_own_ptr, KEY_WIDTH, slots[1], slots[3], keys, own, ADD_OWN)


@kernel
def owner_gradients(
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
    upstream_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    pulls_ptr: tl.tensor,
    sloped_ptr: tl.tensor,
    means_ptr: tl.tensor,
    grad_own_ptr: tl.tensor,
    grad_value_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    direct_ptr: tl.tensor,
    grad_scale_ptr: tl.tensor,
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
    UPSTREAM_STRIDE: tl.constexpr,
    ADD_OWN: tl.constexpr,
    ADD_VALUE: tl.constexpr,
    ONE_GRADIENT: tl.constexpr,
) -> None:
    """The query's gradient, as sum(w p f) - mean sum(w f) with f the score's derivative, so one walk does.

    It leaves each `mean`, and for each edge w p in `pulls` and the rescaled w in `coefficients`. An additive
    score's LeakyReLU is folded into `pulls`, and `sloped` is w times its slope.
    """
    slots = open_slots(starts_ptr, order_ptr, own_node_ptr, nodes, edges, SPARE, HEADS, WINDOW, BLOCK_N)
    slot, node, head, real, begin, _end, last = slots
    keys, values = head_columns(head, KEY_DIM, BLOCK_K), head_columns(head, VALUE_DIM, BLOCK_V)
    query = load_rows(query_ptr, QUERY_STRIDE, node, last > begin, keys)
    weight = load_weight(weight_ptr, 0, keys)
    if SCORE == ADDITIVE:
        own_score, key_weight = dot(query, weight), load_weight(weight_ptr, HEADS * KEY_DIM, keys)
    if BY_SENDER:
        own_row = load_rows(value_ptr, VALUE_STRIDE, node, last > begin, values)
    else:
        own_row = load_rows(upstream_ptr, UPSTREAM_STRIDE, node, last > begin, values)
    FACTORS: tl.constexpr = 1 if SCORE == ADDITIVE else BLOCK_K
    pulled = tl.zeros((BLOCK_N, BLOCK_E, FACTORS), tl.float32)
    weighed, mean = tl.zeros_like(pulled), tl.zeros((BLOCK_N, BLOCK_E, 1), tl.float32)
    sent = tl.zeros((BLOCK_N, BLOCK_E, BLOCK_V), tl.float32)

    for step in range(0, count_steps(slots), BLOCK_E):
        edge, other, valid = next_edges(order_ptr, other_node_ptr, slots, step, BLOCK_E)
        at = edge * HEADS + head
        key = load_rows(key_ptr, KEY_STRIDE, other, valid, keys)
        term = load_term(key_table_ptr, type_ptr, attr_ptr, edge, valid, keys, HEADS * KEY_DIM, EDGE_DIM)
        if SCORE == ADDITIVE:
            factor = leaky_slope(own_score + dot(key, key_weight) + load_scalars(bias_ptr, at, valid), slope)
        elif SCORE == GATV2:
            factor = leaky_slope(query + (key + term), slope)
        else:
            factor = key + term
        if not SAME_TERMS:
            term = load_term(
                value_table_ptr, type_ptr, attr_ptr, edge, valid, values, HEADS * VALUE_DIM, EDGE_DIM
            )
        w = load_scalars(weights_ptr, at, valid)
        coefficient = rescale(w, seed_ptr, scale_ptr, edge, head, valid, threshold, keep_scale, HEADS)
        if BY_SENDER:
            upstream = load_rows(upstream_ptr, UPSTREAM_STRIDE, other, valid, values)
            product = dot(upstream, own_row + term)
            sent += coefficient * upstream
        else:
            value = key if KEY_IS_VALUE else load_rows(value_ptr, VALUE_STRIDE, other, valid, values)
            product = dot(own_row, value + term)
        if grad_scale_ptr is not None:
            dropped = rescale(w, seed_ptr, None, edge, head, valid, threshold, keep_scale, HEADS)
            tl.store(grad_scale_ptr + at, dropped * product, valid)
        pull = tl.where(valid, coefficient * product + w * load_scalars(direct_ptr, at, valid), 0.0)
        mean += pull
        pulled += pull * factor
        weighed += w * factor
        if SCORE == ADDITIVE:
            tl.store(sloped_ptr + at, w * factor, valid)
            pull *= factor
        tl.store(pulls_ptr + at, pull, valid)
        if coefficients_ptr is not None:
            tl.store(coefficients_ptr + at, coefficient, valid)

    windows = count_windows(slots, WINDOW)
    pulled = join_lanes(pulled, spare_ptr, slots, windows, 0, SPARE_WIDTH, SPARE, HEADS, WINDOW)
    weighed = join_lanes(weighed, spare_ptr, slots, windows, BLOCK_K, SPARE_WIDTH, SPARE, HEADS, WINDOW)
    if grad_value_ptr is not None:
        sent = join_lanes(sent, spare_ptr, slots, windows, 2 * BLOCK_K, SPARE_WIDTH, SPARE, HEADS, WINDOW)
    mean = join_lanes(
        mean, spare_ptr, slots, windows, 2 * BLOCK_K + BLOCK_V, SPARE_WIDTH, SPARE, HEADS, WINDOW
    )
    if not SPARE:
        tl.store(means_ptr + slot, mean, real)
        grad = (pulled - mean * weighed) * scale
        if grad_weight_ptr is not None:
            store_rows(grad_weight_ptr, HEADS * KEY_DIM, node, real, keys, grad * query, False)
        _store_gradients(
            grad_own_ptr,
            grad_value_ptr,
            slots,
            grad * weight,
            sent,
            keys,
            values,
            HEADS * KEY_DIM,
            HEADS * VALUE_DIM,
            ADD_OWN,
            ADD_VALUE,
            ONE_GRADIENT,
        )


@kernel
def other_gradients(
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
    upstream_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    pulls_ptr: tl.tensor,
    sloped_ptr: tl.tensor,
    means_ptr: tl.tensor,
    grad_own_ptr: tl.tensor,
    grad_value_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_scores_ptr: tl.tensor,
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
    UPSTREAM_STRIDE: tl.constexpr,
    ADD_OWN: tl.constexpr,
    ADD_VALUE: tl.constexpr,
    ONE_GRADIENT: tl.constexpr,
) -> None:
    """The key's gradient, from what `owner_gradients` left. `grad_scores` is the gradient of `edge_bias`."""
    slots = open_slots(starts_ptr, order_ptr, own_node_ptr, nodes, edges, SPARE, HEADS, WINDOW, BLOCK_N)
    _slot, node, head, real, begin, _end, last = slots
    keys, values = head_columns(head, KEY_DIM, BLOCK_K), head_columns(head, VALUE_DIM, BLOCK_V)
    key = load_rows(key_ptr, KEY_STRIDE, node, last > begin, keys)
    FACTORS: tl.constexpr = 1 if SCORE == ADDITIVE else BLOCK_K
    grad = tl.zeros((BLOCK_N, BLOCK_E, FACTORS), tl.float32)
    grad_weight, sent = tl.zeros_like(grad), tl.zeros((BLOCK_N, BLOCK_E, BLOCK_V), tl.float32)

    for step in range(0, count_steps(slots), BLOCK_E):
        edge, owner, valid = next_edges(order_ptr, other_node_ptr, slots, step, BLOCK_E)
        at = edge * HEADS + head
        mean = load_scalars(means_ptr, owner * HEADS + head, valid)
        grad_score = load_scalars(pulls_ptr, at, valid) - mean * load_scalars(sloped_ptr, at, valid)
        if SCORE == ADDITIVE:
            grad += grad_score
        elif SCORE == DOT:
            grad += grad_score * load_rows(query_ptr, QUERY_STRIDE, owner, valid, keys)
        else:
            term = load_term(key_table_ptr, type_ptr, attr_ptr, edge, valid, keys, HEADS * KEY_DIM, EDGE_DIM)
            inner = load_rows(query_ptr, QUERY_STRIDE, owner, valid, keys) + (key + term)
            part = grad_score * leaky_slope(inner, slope)
            grad += part
            grad_weight += tl.where(valid, part * inner, 0.0)
        if grad_value_ptr is not None:
            upstream = load_rows(upstream_ptr, UPSTREAM_STRIDE, owner, valid, values)
            sent += load_scalars(coefficients_ptr, at, valid) * upstream
        if grad_scores_ptr is not None:
            tl.store(grad_scores_ptr + at, grad_score, valid)

    windows = count_windows(slots, WINDOW)
    grad = join_lanes(grad, spare_ptr, slots, windows, 0, SPARE_WIDTH, SPARE, HEADS, WINDOW) * scale
    if SCORE == GATV2:
        grad_weight = join_lanes(
            grad_weight, spare_ptr, slots, windows, BLOCK_K, SPARE_WIDTH, SPARE, HEADS, WINDOW
        )
    if grad_value_ptr is not None:
        sent = join_lanes(sent, spare_ptr, slots, windows, 2 * BLOCK_K, SPARE_WIDTH, SPARE, HEADS, WINDOW)
    if not SPARE:
        if grad_weight_ptr is not None:
            rows = grad_weight * scale if SCORE == GATV2 else grad * key
            store_rows(grad_weight_ptr, HEADS * KEY_DIM, node, real, keys, rows, False)
        weight = load_weight(weight_ptr, HEADS * KEY_DIM if SCORE == ADDITIVE else 0, keys)
        _store_gradients(
            grad_own_ptr,
            grad_value_ptr,
            slots,
            grad * weight,
            sent,
            keys,
            values,
            HEADS * KEY_DIM,
            HEADS * VALUE_DIM,
            ADD_OWN,
            ADD_VALUE,
            ONE_GRADIENT,
        )


@kernel
def term_gradients(
    out_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    own_ptr: tl.tensor,
    own_node_ptr: tl.tensor,
    other_ptr: tl.tensor,
    other_node_ptr: tl.tensor,
    table_ptr: tl.tensor,
    type_ptr: tl.tensor,
    attr_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale: tl.tensor,
    slope: tl.tensor,
    first: tl.tensor,
    edges: tl.tensor,
    OWN_STRIDE: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
    ADD: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EDGE_DIM: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """out = scale c own, or with a weight, scale c weight LeakyReLU'(own + other + term).

    c is each edge's coefficient, and the edges are those from `first` on.
    """
    WIDTH: tl.constexpr = HEADS * DIM
    CHUNKS: tl.constexpr = (WIDTH + BLOCK_W - 1) // BLOCK_W
    row = (tl.program_id(0) // CHUNKS).to(tl.int64) * BLOCK_E + tl.arange(0, BLOCK_E)[:, None]
    column = tl.program_id(0) % CHUNKS * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    edge, valid, columns = first + row, row < edges, (column, column < WIDTH)
    own_node = tl.load(own_node_ptr + edge, valid, other=0).to(tl.int64)
    factor = load_rows(own_ptr, OWN_STRIDE, own_node, valid, columns)
    if weight_ptr is not None:
        other_node = tl.load(other_node_ptr + edge, valid, other=0).to(tl.int64)
        other = load_rows(other_ptr, OTHER_STRIDE, other_node, valid, columns)
        other += load_term(table_ptr, type_ptr, attr_ptr, edge, valid, columns, WIDTH, EDGE_DIM)
        factor = load_weight(weight_ptr, 0, columns) * leaky_slope(factor + other, slope)
    coefficients = load_scalars(coefficients_ptr, edge * HEADS + column // DIM, valid & columns[1])
    store_rows(out_ptr, WIDTH, row, valid, columns, coefficients * scale * factor, ADD)
