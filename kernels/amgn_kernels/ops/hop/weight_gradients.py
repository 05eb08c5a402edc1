"""All of a hop's weight gradients from one batched product. Both GPU backends use this."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor

from amgn_kernels.ops.hop.arguments import HALVES, Update
from amgn_kernels.runtime.arguments import no_autocast
from amgn_kernels.runtime.workspace import Part

_MOST_SHARES = 4


def weight_gradients(
    nodes: Tensor, updates: Sequence[Update], width: int, left: Part, right: Part
) -> tuple[list[Tensor], list[Tensor]]:
    """d[W; a] = left^T right for each update.

    Args:
        nodes: (B, N, D), for its shape.
        width: D with its padding.
        left: (G, B N, width + HALVES): the gradients of the projected rows, and beside them of the scores.
        right: (G, B N, width): each update's input, with zeros in rows that have no edge.

    Returns:
        The gradient of each (R, 2, D) score weight, and of each (D, D) projection. They are contiguous parts
        of one tensor.
    """
    graphs, count, dim = nodes.shape
    # The results are small and the sums long, so each sum is cut into shares to occupy more of the GPU.
    # Adding the shares takes the place of the copy that would drop the padding.
    shares, tall = gcd(graphs, _MOST_SHARES), width + HALVES
    batch, rows = len(updates) * shares, graphs * count // shares
    with no_autocast(nodes.device):
        parts = torch.bmm(
            left.strided((batch, tall, rows), (rows * tall, 1, tall)),
            right.strided((batch, rows, width), (rows * width, width, 1)),
        )
        size = tall * width
        grads = parts.as_strided((len(updates), shares, tall, dim), (shares * size, size, width, 1)).sum(1)
    scores = [
        grads.as_strided(update.score.shape, (2 * dim, dim, 1), (u * tall + width) * dim)
        for u, update in enumerate(updates)
    ]
    return scores, [grads.as_strided((dim, dim), (dim, 1), u * tall * dim) for u in range(len(updates))]
