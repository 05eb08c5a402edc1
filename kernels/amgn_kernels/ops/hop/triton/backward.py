"""One update's backward pass in Triton: a kernel over tiles of receivers, then one over tiles of senders."""

import triton
import triton.language as tl

from amgn_kernels.ops.hop.triton.group import HALVES, RUN_TIME, place, relation_scores, score_table, softmax
from amgn_kernels.ops.relation_attention.triton.links import (
    link_scores,
    load_cells,
    load_rows,
    store_rows,
    sum_over_nodes,
)


@triton.jit
def _workspace(workspace: tl.tensor, graph: tl.tensor, N: tl.tensor, R: tl.tensor, tiles: tl.tensor) -> tuple:
    """One graph's float32 rows of N, which the receivers' kernel leaves for the senders'.

    Shift and factor (2 rows), scores (2 R), receivers' gradients (R), each tile's senders' gradients (R).
    """
    statistics = workspace + graph * (2 + (3 + tiles) * R) * N
    return statistics, statistics + 2 * N, statistics + (2 + 2 * R) * N, statistics + (2 + 3 * R) * N


@triton.jit(do_not_specialize=RUN_TIME)
def update_backward_receivers(
    grad: tl.tensor,
    relu_mask: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    score_weight: tl.tensor,
    proj_weight: tl.tensor,
    grad_projected: tl.tensor,
    grad_aggregated: tl.tensor,
    workspace: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    relations: tl.tensor,
    group: tl.tensor,
    slope: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Back through the ReLU, the projection and the softmax, which is computed again."""
    N = N // ALIGN * ALIGN
    graph, tile = place(N, BLOCK_M)
    rows, columns = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, NODES)
    grad, relu_mask, nodes = grad + graph * N * D, relu_mask + graph * N * D, nodes + graph * N * D
    grad_projected, grad_aggregated = grad_projected + graph * N * WIDTH, grad_aggregated + graph * N * WIDTH
    statistics, saved_scores, grad_receiver, grad_sender = _workspace(
        workspace, graph, N, R, tl.cdiv(N, BLOCK_M)
    )
    grad_sender += tile * R * N
    cells = load_cells(edges + graph * N * N, rows, columns, N, False) & group.to(tl.uint8)
    active = tl.max(cells, 1) != 0

    if tl.max(active.to(tl.int32)) == 0:
        for r in range(R):
            tl.store(grad_receiver + r * N + rows, 0.0, rows < N)
            tl.store(grad_sender + r * N + columns, 0.0, columns < N)
        return

    for k in range(0, D, BLOCK_K):
        d = k + tl.arange(0, BLOCK_K)
        passed = tl.where(
            load_rows(relu_mask, rows, active, D, d, D) != 0, load_rows(grad, rows, active, D, d, D), 0.0
        )
        store_rows(grad_projected, rows, active, WIDTH, d, WIDTH, passed)
    senders = tl.max(cells, 0) != 0
    needed = senders | ((columns // BLOCK_M == tile) & (columns < N))
    table = score_table(nodes, score_weight, needed, R, D, BLOCK_K, PRECISION)
    # Tiles that need the same node write the same bits.
    halves = tl.arange(0, HALVES)[None, :]
    tl.store(saved_scores + halves * N + columns[:, None], table, needed[:, None] & (halves < 2 * R))
    tl.debug_barrier()

    grad_weights = tl.zeros((BLOCK_M, NODES), tl.float32)
    for first in range(0, D, BLOCK_N):
        o = first + tl.arange(0, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, D, BLOCK_K):
            e = k + tl.arange(0, BLOCK_K)
            part = load_rows(grad_projected, rows, active, WIDTH, e, WIDTH)
            total = tl.dot(part, load_rows(proj_weight, e, e < D, D, o, D), total, input_precision=PRECISION)
        store_rows(grad_aggregated, rows, active, WIDTH, o, WIDTH, total)
        values = load_rows(nodes, columns, senders, D, o, D)
        grad_weights = tl.dot(total.to(values.dtype), values.T, grad_weights, input_precision=PRECISION)

    weights, shift, scale = softmax(cells, table, rows, relations, R, slope)
    tl.store(statistics + rows, shift, active)
    tl.store(statistics + N + rows, scale, active)
    centred = (grad_weights - tl.sum(weights * grad_weights, 1)[:, None]) * scale[:, None]
    for r in range(R):
        scores, slopes = relation_scores(cells, table, rows, relations, r, slope)
        grad_scores = tl.exp(scores - shift[:, None]) * centred * slopes
        tl.store(grad_receiver + r * N + rows, tl.sum(grad_scores, 1), rows < N)
        tl.store(grad_sender + r * N + columns, tl.sum(grad_scores, 0), columns < N)


@triton.jit(do_not_specialize=RUN_TIME)
def update_backward_senders(
    grad: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    score_weight: tl.tensor,
    grad_projected: tl.tensor,
    grad_aggregated: tl.tensor,
    workspace: tl.tensor,
    grad_nodes: tl.tensor,
    wgrad_lhs: tl.tensor,
    wgrad_rhs: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    relations: tl.tensor,
    group: tl.tensor,
    slope: tl.tensor,
    receiver_tiles: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each node gathers its own gradient, so nothing is added atomically.

    It also fills `wgrad_lhs` (B N, WIDTH + HALVES) and `wgrad_rhs` (B N, WIDTH), whose product is both
    weights' gradient. The second holds the nodes, with zeros for those that have no edge and may be NaN.
    """
    N = N // ALIGN * ALIGN
    graph, tile = place(N, BLOCK_M)
    rows, columns, halves = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, NODES), tl.arange(0, HALVES)
    grad, grad_nodes = grad + graph * N * D, grad_nodes + graph * N * D
    grad_projected, grad_aggregated = grad_projected + graph * N * WIDTH, grad_aggregated + graph * N * WIDTH
    nodes += graph * N * D
    wgrad_lhs += graph * N * (WIDTH + HALVES)
    wgrad_rhs += graph * N * WIDTH
    statistics, saved_scores, grad_receiver, grad_sender = _workspace(workspace, graph, N, R, receiver_tiles)
    cells = load_cells(edges + graph * N * N, rows, columns, N, True) & group.to(tl.uint8)

    offsets = (halves // 2)[None, :] * N + rows[:, None]
    exists = (rows < N)[:, None] & (halves < 2 * R)[None, :]
    grad_scores = tl.load(grad_receiver + offsets, exists & (halves % 2 == 0)[None, :], other=0.0)
    for t in range(receiver_tiles):
        grad_scores += tl.load(
            grad_sender + t * R * N + offsets, exists & (halves % 2 == 1)[None, :], other=0.0
        )
    store_rows(wgrad_lhs + WIDTH, rows, rows < N, WIDTH + HALVES, halves, HALVES, grad_scores)
    sends = tl.max(cells, 1) != 0
    live = sends | (tl.max((grad_scores != 0).to(tl.int32), 1) != 0)

    if tl.max(live.to(tl.int32)) == 0:
        for first in tl.range(0, D, 128, loop_unroll_factor=3):
            d = first + tl.arange(0, 128)
            store_rows(grad_nodes, rows, rows < N, D, d, D, load_rows(grad, rows, rows < N, D, d, D))
            zeros = tl.zeros((BLOCK_M, 128), tl.float32)
            store_rows(wgrad_lhs, rows, rows < N, WIDTH + HALVES, d, WIDTH, zeros)
            store_rows(wgrad_rhs, rows, rows < N, WIDTH, d, WIDTH, zeros)
        return

    receivers = tl.max(cells, 0) != 0
    shift = tl.load(statistics + columns, receivers, other=0.0)
    weights = tl.zeros((BLOCK_M, NODES), tl.float32)
    for r in range(R):
        own = tl.load(saved_scores + (2 * r + 1) * N + rows, sends, other=0.0)
        other = tl.load(saved_scores + 2 * r * N + columns, receivers, other=0.0)
        weights += tl.exp(link_scores(cells, relations, r, own, other, slope)[0] - shift[None, :])
    dtype: tl.constexpr = grad.dtype.element_ty
    narrow = (weights * tl.load(statistics + N + columns, receivers, other=0.0)[None, :]).to(dtype)

    for first in range(0, D, BLOCK_N):
        o = first + tl.arange(0, BLOCK_N)
        score_rows = load_rows(score_weight, halves, halves < 2 * R, D, o, D)
        total = tl.dot(grad_scores.to(dtype), score_rows, input_precision=PRECISION)
        part = load_rows(grad_aggregated, columns, receivers, WIDTH, o, WIDTH)
        total += sum_over_nodes(narrow, part, PRECISION)
        store_rows(grad_nodes, rows, rows < N, D, o, D, total + load_rows(grad, rows, rows < N, D, o, D))
        part = load_rows(grad_projected, columns, receivers, WIDTH, o, WIDTH)
        store_rows(
            wgrad_lhs, rows, rows < N, WIDTH + HALVES, o, WIDTH, sum_over_nodes(narrow, part, PRECISION)
        )
        store_rows(wgrad_rhs, rows, rows < N, WIDTH, o, WIDTH, load_rows(nodes, rows, live, D, o, D))
