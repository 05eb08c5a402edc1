"""Triton pieces that the bitmask ops share.

A program takes a tile of BLOCK_M nodes at one end of the links, against all BLOCK_N nodes at the other.
"""

import triton
import triton.language as tl


@triton.jit
def load_cells(
    edges: tl.tensor, rows: tl.tensor, columns: tl.tensor, N: tl.tensor, SENDS: tl.constexpr
) -> tl.tensor:
    """One graph's bitmask, with the tile's own nodes as rows: senders if SENDS, else receivers."""
    offsets = columns[None, :] * N + rows[:, None] if SENDS else rows[:, None] * N + columns[None, :]
    return tl.load(edges + offsets, (rows < N)[:, None] & (columns < N)[None, :], other=0)


@triton.jit
def load_rows(
    start: tl.tensor, rows: tl.tensor, keep: tl.tensor, stride: tl.tensor, d: tl.tensor, D: tl.tensor
) -> tl.tensor:
    return tl.load(start + rows[:, None] * stride + d[None, :], keep[:, None] & (d < D)[None, :], other=0.0)


@triton.jit
def store_rows(
    start: tl.tensor,
    rows: tl.tensor,
    keep: tl.tensor,
    stride: tl.tensor,
    d: tl.tensor,
    D: tl.tensor,
    tile: tl.tensor,
) -> None:
    value = tile.to(start.dtype.element_ty)
    tl.store(start + rows[:, None] * stride + d[None, :], value, keep[:, None] & (d < D)[None, :])


@triton.jit
def sum_over_nodes(weights: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """(M, nodes) @ (nodes, K), in float32.

    In a plain product each warp holds whole rows of `weights`, which in float32 do not fit its registers.
    There the warps take a share of the nodes each.
    """
    if values.dtype == tl.float32 and values.shape[0] >= 128:
        PARTS: tl.constexpr = 4 if values.shape[0] == 128 else 8
        SHARE: tl.constexpr = values.shape[0] // PARTS
        left = weights.reshape(weights.shape[0], PARTS, SHARE).permute(1, 0, 2)
        total = tl.sum(
            tl.dot(left, values.reshape(PARTS, SHARE, values.shape[1]), input_precision=PRECISION), 0
        )
    else:
        total = tl.dot(weights, values, input_precision=PRECISION)
    return total


@triton.jit
def column(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, table.shape[1])[None, :] == index, table, 0.0), 1)


@triton.jit
def link_scores(
    cells: tl.tensor, relations: tl.tensor, r: tl.tensor, own: tl.tensor, other: tl.tensor, slope: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Relation r's LeakyReLU scores, -inf where there is no link, and their derivatives."""
    linked = (cells & tl.cast(1 << (relations >> 3 * r & 7), tl.uint8)) != 0
    raw = own[:, None] + other[None, :]
    return tl.where(linked, tl.where(raw > 0, raw, raw * slope), float("-inf")), tl.where(raw > 0, 1.0, slope)


@triton.jit
def finite_or_zero(largest: tl.tensor) -> tl.tensor:
    """A shift that is safe for a row with no link."""
    return tl.where(largest == float("-inf"), 0.0, largest)


@triton.jit
def softmax_step(scores: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One relation of an online softmax: its numerators, the factor on earlier ones, and the new maximum."""
    updated = tl.maximum(largest, tl.max(scores, 1))
    shift = finite_or_zero(updated)
    return tl.exp(scores - shift[:, None]), tl.exp(largest - shift), updated
