"""relation_attention in Triton.

Each kernel works from one end of the links: senders if SENDS, else receivers. The OWNER end is the one
whose weights sum to 1. `statistics` holds three rows of N a head: shift, normalising factor, mean gradient.
Strides come as (graph, head, relation, node).
"""

import triton
import triton.language as tl

from amgn_kernels.backends.triton.pieces import kept, reciprocal
from amgn_kernels.ops.relation_attention.triton.links import (
    finite_or_zero,
    link_scores,
    load_cells,
    load_rows,
    softmax_step,
    store_rows,
    sum_over_nodes,
)

_RUN_TIME = ["N", "H", "R", "relations", "threshold"]


@triton.jit
def _open(
    edges: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    R: tl.tensor,
    SENDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple:
    """This program's head (counted over all graphs), rows, columns and cells."""
    tiles = tl.cdiv(N, BLOCK_M)
    plane = (tl.program_id(0) // tiles).to(tl.int64)
    rows, columns = tl.program_id(0) % tiles * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    cells = load_cells(edges + plane // H * N * N, rows, columns, N, SENDS)
    return plane, rows, columns, cells & ((1 << R) - 1).to(tl.uint8)


@triton.jit
def _scores(
    own_score: tl.tensor,
    other_score: tl.tensor,
    tile: tl.tuple,
    N: tl.tensor,
    R: tl.tensor,
    relations: tl.tensor,
    r: tl.tensor,
    slope: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    plane, rows, columns, cells = tile
    own = tl.load(own_score + (plane * R + r) * N + rows, rows < N, other=0.0)
    other = tl.load(other_score + (plane * R + r) * N + columns, columns < N, other=0.0)
    return link_scores(cells, relations, r, own, other, slope)


@triton.jit
def _statistic(
    statistics: tl.tensor, which: tl.constexpr, tile: tl.tuple, N: tl.tensor, OWNER: tl.constexpr
) -> tl.tensor:
    plane, rows, columns, _ = tile
    owners = rows[:, None] if OWNER else columns[None, :]
    return tl.load(statistics + (plane * 3 + which) * N + owners, owners < N, other=0.0)


@triton.jit
def _drop(
    weights: tl.tensor,
    seed: tl.tensor,
    tile: tl.tuple,
    r: tl.tensor,
    threshold: tl.tensor,
    SENDS: tl.constexpr,
) -> tl.tensor:
    if seed is not None:
        plane, rows, columns, _ = tile
        receiver, sender = (columns[None, :], rows[:, None]) if SENDS else (rows[:, None], columns[None, :])
        weights = tl.where(kept(seed, plane, r, receiver, sender, threshold), weights, 0.0)
    return weights


@triton.jit
def _head(start: tl.tensor, strides: tl.tuple, plane: tl.tensor, H: tl.tensor, r: tl.tensor) -> tl.tensor:
    return start + plane // H * strides[0] + plane % H * strides[1] + (plane * 0 + r) * strides[2]


@triton.jit(do_not_specialize=_RUN_TIME)
def softmax_statistics(
    own_score: tl.tensor,
    other_score: tl.tensor,
    edges: tl.tensor,
    statistics: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    R: tl.tensor,
    relations: tl.tensor,
    slope: tl.tensor,
    SENDS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    tile = _open(edges, N, H, R, SENDS, BLOCK_M, BLOCK_N)
    plane, rows, _columns, _cells = tile
    largest, total = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for r in range(R):
        scores = _scores(own_score, other_score, tile, N, R, relations, r, slope)[0]
        numerators, factor, largest = softmax_step(scores, largest)
        total = total * factor + tl.sum(numerators, 1)
    tl.store(statistics + plane * 3 * N + rows, finite_or_zero(largest), rows < N)
    tl.store(statistics + (plane * 3 + 1) * N + rows, reciprocal(total), rows < N)


@triton.jit(do_not_specialize=_RUN_TIME)
def weighted_sum(
    own_score: tl.tensor,
    other_score: tl.tensor,
    edges: tl.tensor,
    statistics: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    R: tl.tensor,
    relations: tl.tensor,
    slope: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    source: tl.tensor,
    source_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    SENDS: tl.constexpr,
    OWNER: tl.constexpr,
    PER_RELATION: tl.constexpr,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Receivers sum their senders' values. With SENDS, senders sum their receivers' gradients."""
    tile = _open(edges, N, H, R, SENDS, BLOCK_M, BLOCK_N)
    plane, rows, columns, cells = tile
    shift = _statistic(statistics, 0, tile, N, OWNER)
    scale = _statistic(statistics, 1, tile, N, OWNER)
    linked = tl.max(cells, 0) != 0
    d = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    total, summed = tl.zeros((BLOCK_M, BLOCK_K), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for r in range(R):
        scores = _scores(own_score, other_score, tile, N, R, relations, r, slope)[0]
        weights = _drop(tl.exp(scores - shift) * scale, seed, tile, r, threshold, SENDS)
        if PER_RELATION:
            part = load_rows(
                _head(source, source_strides, plane, H, r), columns, linked, source_strides[3], d, D
            )
            product = sum_over_nodes(weights.to(part.dtype), part, PRECISION) * keep_scale
            if SENDS:
                store_rows(
                    _head(out, out_strides, plane, H, r), rows, rows < N, out_strides[3], d, D, product
                )
            else:
                total += product
        else:
            summed += weights
    if not PER_RELATION:
        shared = load_rows(
            _head(source, source_strides, plane, H, 0), columns, linked, source_strides[3], d, D
        )
        total = sum_over_nodes(summed.to(shared.dtype), shared, PRECISION) * keep_scale
    if not (PER_RELATION and SENDS):
        store_rows(_head(out, out_strides, plane, H, 0), rows, rows < N, out_strides[3], d, D, total)


@triton.jit
def _products(
    own: tl.tensor,
    own_stride: tl.tensor,
    other: tl.tensor,
    other_stride: tl.tensor,
    tile: tl.tuple,
    D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """For each pair, the receiver's gradient dotted with the sender's value."""
    _, rows, columns, cells = tile
    linked_rows, linked_columns = tl.max(cells, 1) != 0, tl.max(cells, 0) != 0
    total = tl.zeros(cells.shape, tl.float32)
    for first in range(0, D, BLOCK_K):
        d = first + tl.arange(0, BLOCK_K)
        left = load_rows(own, rows, linked_rows, own_stride, d, D)
        right = load_rows(other, columns, linked_columns, other_stride, d, D)
        total = tl.dot(left, right.T, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=_RUN_TIME)
def score_gradients(
    own_score: tl.tensor,
    other_score: tl.tensor,
    edges: tl.tensor,
    statistics: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    R: tl.tensor,
    relations: tl.tensor,
    slope: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    own: tl.tensor,
    own_strides: tl.tuple,
    other: tl.tensor,
    other_strides: tl.tuple,
    out: tl.tensor,
    SENDS: tl.constexpr,
    OWNER: tl.constexpr,
    PER_RELATION: tl.constexpr,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The OWNER end runs first, and leaves each softmax's mean gradient for the other."""
    tile = _open(edges, N, H, R, SENDS, BLOCK_M, BLOCK_N)
    plane, rows, _columns, _cells = tile
    shift = _statistic(statistics, 0, tile, N, OWNER)
    scale = _statistic(statistics, 1, tile, N, OWNER)
    known_mean = 0.0 if OWNER else _statistic(statistics, 2, tile, N, OWNER)
    own, other = _head(own, own_strides, plane, H, 0), _head(other, other_strides, plane, H, 0)
    if PER_RELATION:
        products = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    else:
        products = _products(own, own_strides[3], other, other_strides[3], tile, D, BLOCK_K, PRECISION)
    slots = tl.arange(0, 8)[None, :]
    mean = tl.zeros((BLOCK_M,), tl.float32)
    grads, sloped = tl.zeros((BLOCK_M, 8), tl.float32), tl.zeros((BLOCK_M, 8), tl.float32)
    for r in range(R):
        if PER_RELATION:
            products = _products(own, own_strides[3], other, other_strides[3], tile, D, BLOCK_K, PRECISION)
            own, other = own + own_strides[2], other + other_strides[2]
        scores, slopes = _scores(own_score, other_score, tile, N, R, relations, r, slope)
        alpha = tl.exp(scores - shift) * scale
        grad_alpha = _drop(products * keep_scale, seed, tile, r, threshold, SENDS)
        grads = tl.where(slots == r, tl.sum(alpha * slopes * (grad_alpha - known_mean), 1)[:, None], grads)
        if OWNER:
            mean += tl.sum(alpha * grad_alpha, 1)
            sloped = tl.where(slots == r, tl.sum(alpha * slopes, 1)[:, None], sloped)
    if OWNER:
        tl.store(statistics + (plane * 3 + 2) * N + rows, mean, rows < N)
        grads -= mean[:, None] * sloped
    tl.store(out + (plane * R + slots) * N + rows[:, None], grads, (rows < N)[:, None] & (slots < R))
