"""Triton pieces of one update's attention, which the forward and backward kernels share.

D is a compile-time constant, and N is marked as a multiple of ALIGN, so that loads are vectorised.
NODES is N rounded up to a power of two. Scratch rows have WIDTH elements: D rounded up to 16.
"""

import triton
import triton.language as tl

from amgn_kernels.backends.triton.pieces import reciprocal
from amgn_kernels.ops.hop import arguments
from amgn_kernels.ops.relation_attention.triton.links import (
    column,
    finite_or_zero,
    link_scores,
    load_rows,
    softmax_step,
)

# One compiled kernel serves every graph size in a tile's range, and every group.
RUN_TIME = ["N", "R", "relations", "group", "receiver_tiles"]
HALVES = tl.constexpr(arguments.HALVES)  # Columns of a score table.


@triton.jit
def place(N: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's graph and tile."""
    tiles = tl.cdiv(N, BLOCK_M)
    return (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles


@triton.jit
def score_table(
    nodes: tl.tensor,
    score_weight: tl.tensor,
    needed: tl.tensor,
    R: tl.tensor,
    D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """(NODES, HALVES): each needed node's score as a receiver and as a sender."""
    columns, halves = tl.arange(0, needed.shape[0]), tl.arange(0, HALVES)
    table = tl.zeros((needed.shape[0], HALVES), tl.float32)
    for first in range(0, D, BLOCK_K):
        d = first + tl.arange(0, BLOCK_K)
        weight = load_rows(score_weight, halves, halves < 2 * R, D, d, D)
        table = tl.dot(load_rows(nodes, columns, needed, D, d, D), weight.T, table, input_precision=PRECISION)
    return table


@triton.jit
def relation_scores(
    cells: tl.tensor, table: tl.tensor, rows: tl.tensor, relations: tl.tensor, r: tl.tensor, slope: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    own = tl.gather(column(table, 2 * r), rows % table.shape[0], 0)
    return link_scores(cells, relations, r, own, column(table, 2 * r + 1), slope)


@triton.jit
def softmax(
    cells: tl.tensor, table: tl.tensor, rows: tl.tensor, relations: tl.tensor, R: tl.tensor, slope: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights summed over relations, with each receiver's shift and normalising factor."""
    weights = tl.zeros(cells.shape, tl.float32)
    largest = tl.full(rows.shape, float("-inf"), tl.float32)
    for r in range(R):
        scores, _ = relation_scores(cells, table, rows, relations, r, slope)
        numerators, factor, largest = softmax_step(scores, largest)
        weights = weights * factor[:, None] + numerators
    scale = reciprocal(tl.sum(weights, 1))
    return weights * scale[:, None], finite_or_zero(largest), scale
