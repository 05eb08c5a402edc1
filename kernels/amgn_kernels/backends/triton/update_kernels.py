"""group_update in Triton: one launch forward, two backward. Tiles with no edge are only copied.

D is a compile-time constant, and N is marked as a multiple of ALIGN, so that loads are vectorised.
Scratch rows have WIDTH elements: D rounded up to 16.
"""

import triton
import triton.language as tl

from amgn_kernels.backends.triton.links import (
    column,
    finite_or_zero,
    link_scores,
    load_cells,
    load_rows,
    reciprocal,
    softmax_step,
    store_rows,
)

# One compiled kernel serves every graph size in a tile's range, and every group.
_RUN_TIME = ["N", "R", "relations", "group", "receiver_tiles"]
HALVES = tl.constexpr(16)  # Columns of a score table: receiver and sender, for up to 8 relations.


@triton.jit
def _place(N: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's graph and tile."""
    tiles = tl.cdiv(N, ROWS)
    return (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles


@triton.jit
def _score_table(
    nodes: tl.tensor,
    score_weight: tl.tensor,
    needed: tl.tensor,
    R: tl.tensor,
    D: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """(COLUMNS, HALVES): each needed node's score as a receiver and as a sender."""
    columns, halves = tl.arange(0, needed.shape[0]), tl.arange(0, HALVES)
    table = tl.zeros((needed.shape[0], HALVES), tl.float32)
    for first in range(0, D, DEPTH):
        d = first + tl.arange(0, DEPTH)
        weight = load_rows(score_weight, halves, halves < 2 * R, D, d, D)
        table = tl.dot(load_rows(nodes, columns, needed, D, d, D), weight.T, table, input_precision=PRECISION)
    return table


@triton.jit
def _relation_scores(
    cells: tl.tensor, table: tl.tensor, rows: tl.tensor, relations: tl.tensor, r: tl.tensor, slope: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    own = tl.gather(column(table, 2 * r), rows % table.shape[0], 0)
    return link_scores(cells, relations, r, own, column(table, 2 * r + 1), slope)


@triton.jit
def _softmax(
    cells: tl.tensor, table: tl.tensor, rows: tl.tensor, relations: tl.tensor, R: tl.tensor, slope: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights summed over relations, with each receiver's shift and normalising factor."""
    weights = tl.zeros(cells.shape, tl.float32)
    largest = tl.full(rows.shape, float("-inf"), tl.float32)
    for r in range(R):
        scores, _ = _relation_scores(cells, table, rows, relations, r, slope)
        numerators, factor, largest = softmax_step(scores, largest)
        weights = weights * factor[:, None] + numerators
    scale = reciprocal(tl.sum(weights, 1))
    return weights * scale[:, None], finite_or_zero(largest), scale


@triton.jit(do_not_specialize=_RUN_TIME)
def update_forward(
    nodes: tl.tensor,
    edges: tl.tensor,
    score_weight: tl.tensor,
    proj_weight: tl.tensor,
    out: tl.tensor,
    fired: tl.tensor,
    heard: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    relations: tl.tensor,
    group: tl.tensor,
    slope: tl.tensor,
    TRAINING: tl.constexpr,
    RESIDENT: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """What the receivers hear stays in registers if RESIDENT, and otherwise passes through `heard`."""
    N = N // ALIGN * ALIGN
    graph, tile = _place(N, ROWS)
    rows, columns = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    nodes, out, fired, heard = (
        nodes + graph * N * D,
        out + graph * N * D,
        fired + graph * N * D,
        heard + graph * N * WIDTH,
    )
    cells = load_cells(edges + graph * N * N, rows, columns, N, False) & group.to(tl.uint8)
    active = tl.max(cells, 1) != 0

    if tl.max(active.to(tl.int32)) == 0:
        for first in tl.range(0, D, 128, loop_unroll_factor=3):
            d = first + tl.arange(0, 128)
            store_rows(out, rows, rows < N, D, d, D, load_rows(nodes, rows, rows < N, D, d, D))
            if TRAINING:
                store_rows(fired, rows, rows < N, D, d, D, tl.zeros((ROWS, 128), tl.uint8))
        return

    senders = tl.max(cells, 0) != 0
    needed = senders | ((columns // ROWS == tile) & (columns < N))
    table = _score_table(nodes, score_weight, needed, R, D, DEPTH, PRECISION)
    weights = _softmax(cells, table, rows, relations, R, slope)[0].to(nodes.dtype.element_ty)

    if RESIDENT:
        chunks = ()
        for k in tl.static_range(0, D, DEPTH):
            values = load_rows(nodes, columns, senders, D, k + tl.arange(0, DEPTH), D)
            chunks += (tl.dot(weights, values, input_precision=PRECISION).to(weights.dtype),)  # type: ignore[assignment]
    else:
        for k in range(0, D, DEPTH):
            d = k + tl.arange(0, DEPTH)
            chunk = tl.dot(weights, load_rows(nodes, columns, senders, D, d, D), input_precision=PRECISION)
            store_rows(heard, rows, active, WIDTH, d, WIDTH, chunk)
        tl.debug_barrier()

    for first in range(0, D, OUTPUTS):
        o = first + tl.arange(0, OUTPUTS)
        residual = load_rows(nodes, rows, rows < N, D, o, D)
        projected = tl.zeros((ROWS, OUTPUTS), tl.float32)
        if RESIDENT:
            for k in tl.static_range(0, D, DEPTH):
                weight = load_rows(proj_weight, o, o < D, D, k + tl.arange(0, DEPTH), D)
                projected = tl.dot(chunks[k // DEPTH], weight.T, projected, input_precision=PRECISION)
        else:
            for k in range(0, D, DEPTH):
                e = k + tl.arange(0, DEPTH)
                weight = load_rows(proj_weight, o, o < D, D, e, D)
                part = load_rows(heard, rows, active, WIDTH, e, WIDTH)
                projected = tl.dot(part, weight.T, projected, input_precision=PRECISION)
        quiet = projected <= 0  # False for NaN, which must reach the loss.
        store_rows(out, rows, rows < N, D, o, D, residual + tl.where(quiet, 0.0, projected))
        if TRAINING:
            store_rows(fired, rows, rows < N, D, o, D, ~quiet)


@triton.jit
def _notes(notes: tl.tensor, graph: tl.tensor, N: tl.tensor, R: tl.tensor, tiles: tl.tensor) -> tuple:
    """One graph's float32 rows of N, which the receivers' kernel leaves for the senders'.

    Shift and factor (2 rows), scores (2 R), receivers' gradients (R), each tile's senders' gradients (R).
    """
    softmax = notes + graph * (2 + (3 + tiles) * R) * N
    return softmax, softmax + 2 * N, softmax + (2 + 2 * R) * N, softmax + (2 + 3 * R) * N


@triton.jit(do_not_specialize=_RUN_TIME)
def update_backward_receivers(
    grad: tl.tensor,
    fired: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    score_weight: tl.tensor,
    proj_weight: tl.tensor,
    grad_projected: tl.tensor,
    grad_heard: tl.tensor,
    notes: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    relations: tl.tensor,
    group: tl.tensor,
    slope: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Back through the ReLU, the projection and the softmax, which is computed again."""
    N = N // ALIGN * ALIGN
    graph, tile = _place(N, ROWS)
    rows, columns = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    grad, fired, nodes = grad + graph * N * D, fired + graph * N * D, nodes + graph * N * D
    grad_projected, grad_heard = grad_projected + graph * N * WIDTH, grad_heard + graph * N * WIDTH
    softmax, saved_scores, grad_receiver, grad_sender = _notes(notes, graph, N, R, tl.cdiv(N, ROWS))
    grad_sender += tile * R * N
    cells = load_cells(edges + graph * N * N, rows, columns, N, False) & group.to(tl.uint8)
    active = tl.max(cells, 1) != 0

    if tl.max(active.to(tl.int32)) == 0:
        for r in range(R):
            tl.store(grad_receiver + r * N + rows, 0.0, rows < N)
            tl.store(grad_sender + r * N + columns, 0.0, columns < N)
        return

    for k in range(0, D, DEPTH):
        d = k + tl.arange(0, DEPTH)
        passed = tl.where(
            load_rows(fired, rows, active, D, d, D) != 0, load_rows(grad, rows, active, D, d, D), 0.0
        )
        store_rows(grad_projected, rows, active, WIDTH, d, WIDTH, passed)
    senders = tl.max(cells, 0) != 0
    needed = senders | ((columns // ROWS == tile) & (columns < N))
    table = _score_table(nodes, score_weight, needed, R, D, DEPTH, PRECISION)
    # Tiles that need the same node write the same bits.
    halves = tl.arange(0, HALVES)[None, :]
    tl.store(saved_scores + halves * N + columns[:, None], table, needed[:, None] & (halves < 2 * R))
    tl.debug_barrier()

    grad_weights = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, D, OUTPUTS):
        o = first + tl.arange(0, OUTPUTS)
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for k in range(0, D, DEPTH):
            e = k + tl.arange(0, DEPTH)
            part = load_rows(grad_projected, rows, active, WIDTH, e, WIDTH)
            total = tl.dot(part, load_rows(proj_weight, e, e < D, D, o, D), total, input_precision=PRECISION)
        store_rows(grad_heard, rows, active, WIDTH, o, WIDTH, total)
        values = load_rows(nodes, columns, senders, D, o, D)
        grad_weights = tl.dot(total.to(values.dtype), values.T, grad_weights, input_precision=PRECISION)

    weights, shift, scale = _softmax(cells, table, rows, relations, R, slope)
    tl.store(softmax + rows, shift, active)
    tl.store(softmax + N + rows, scale, active)
    centred = (grad_weights - tl.sum(weights * grad_weights, 1)[:, None]) * scale[:, None]
    for r in range(R):
        scores, slopes = _relation_scores(cells, table, rows, relations, r, slope)
        grad_scores = tl.exp(scores - shift[:, None]) * centred * slopes
        tl.store(grad_receiver + r * N + rows, tl.sum(grad_scores, 1), rows < N)
        tl.store(grad_sender + r * N + columns, tl.sum(grad_scores, 0), columns < N)


@triton.jit(do_not_specialize=_RUN_TIME)
def update_backward_senders(
    grad: tl.tensor,
    edges: tl.tensor,
    score_weight: tl.tensor,
    grad_projected: tl.tensor,
    grad_heard: tl.tensor,
    notes: tl.tensor,
    grad_nodes: tl.tensor,
    factors: tl.tensor,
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
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Each node gathers its own gradient, so nothing is added atomically.

    It also fills `factors` (B N, WIDTH + HALVES), whose product with the nodes is both weights' gradient.
    """
    N = N // ALIGN * ALIGN
    graph, tile = _place(N, ROWS)
    rows, columns, halves = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, HALVES)
    grad, grad_nodes = grad + graph * N * D, grad_nodes + graph * N * D
    grad_projected, grad_heard = grad_projected + graph * N * WIDTH, grad_heard + graph * N * WIDTH
    factors += graph * N * (WIDTH + HALVES)
    softmax, saved_scores, grad_receiver, grad_sender = _notes(notes, graph, N, R, receiver_tiles)
    cells = load_cells(edges + graph * N * N, rows, columns, N, True) & group.to(tl.uint8)

    offsets = (halves // 2)[None, :] * N + rows[:, None]
    exists = (rows < N)[:, None] & (halves < 2 * R)[None, :]
    grad_scores = tl.load(grad_receiver + offsets, exists & (halves % 2 == 0)[None, :], other=0.0)
    for t in range(receiver_tiles):
        grad_scores += tl.load(
            grad_sender + t * R * N + offsets, exists & (halves % 2 == 1)[None, :], other=0.0
        )
    store_rows(factors + WIDTH, rows, rows < N, WIDTH + HALVES, halves, HALVES, grad_scores)
    sends = tl.max(cells, 1) != 0

    if tl.max(sends.to(tl.int32)) + tl.max((grad_scores != 0).to(tl.int32)) == 0:
        for first in tl.range(0, D, 128, loop_unroll_factor=3):
            d = first + tl.arange(0, 128)
            store_rows(grad_nodes, rows, rows < N, D, d, D, load_rows(grad, rows, rows < N, D, d, D))
            store_rows(factors, rows, rows < N, WIDTH + HALVES, d, WIDTH, tl.zeros((ROWS, 128), tl.float32))
        return

    receivers = tl.max(cells, 0) != 0
    shift = tl.load(softmax + columns, receivers, other=0.0)
    weights = tl.zeros((ROWS, COLUMNS), tl.float32)
    for r in range(R):
        own = tl.load(saved_scores + (2 * r + 1) * N + rows, sends, other=0.0)
        other = tl.load(saved_scores + 2 * r * N + columns, receivers, other=0.0)
        weights += tl.exp(link_scores(cells, relations, r, own, other, slope)[0] - shift[None, :])
    dtype: tl.constexpr = grad.dtype.element_ty
    narrow = (weights * tl.load(softmax + N + columns, receivers, other=0.0)[None, :]).to(dtype)

    for first in range(0, D, OUTPUTS):
        o = first + tl.arange(0, OUTPUTS)
        score_rows = load_rows(score_weight, halves, halves < 2 * R, D, o, D)
        total = tl.dot(grad_scores.to(dtype), score_rows, input_precision=PRECISION)
        part = load_rows(grad_heard, columns, receivers, WIDTH, o, WIDTH)
        total = tl.dot(narrow, part, total, input_precision=PRECISION)
        store_rows(grad_nodes, rows, rows < N, D, o, D, total + load_rows(grad, rows, rows < N, D, o, D))
        part = load_rows(grad_projected, columns, receivers, WIDTH, o, WIDTH)
        store_rows(
            factors, rows, rows < N, WIDTH + HALVES, o, WIDTH, tl.dot(narrow, part, input_precision=PRECISION)
        )
