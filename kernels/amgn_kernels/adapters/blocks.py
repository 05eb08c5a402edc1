"""Cutting PyG's one block-diagonal graph into a padded batch of small ones, from its edges alone."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends import MAX_NODES
from amgn_kernels.edges import scatter_edges

_STEP = 16  # Blocks are a multiple of this, so that few sizes occur.


class NotCovered(Exception):
    """The fused op cannot express this call. The message says why."""


class _Move(torch.autograd.Function):
    """A gather whose gradient is the opposite gather, which is faster than a sum into zeros."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Tensor, back: Tensor) -> Tensor:
        ctx.indices = back, there
        return rows.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(grad, *ctx.indices), None, None


@dataclass(frozen=True)
class Blocks:
    """Padding repeats a real node. No edge touches it, so it reaches neither results nor gradients."""

    edges: Tensor  # (B, N, N) uint8
    slots: Tensor  # (nodes,): each node's place among the B N
    sources: Tensor  # (B N,): the node in each place

    def pad(self, rows: Tensor) -> Tensor:
        """(nodes, ...) -> (B, N, ...)"""
        return _Move.apply(rows, self.sources, self.slots).unflatten(0, self.edges.shape[:2])

    def unpad(self, padded: Tensor) -> Tensor:
        """(B, N, ...) -> (nodes, ...)"""
        return _Move.apply(padded.flatten(0, 1), self.slots, self.sources)


def split_into_blocks(sender: Tensor, receiver: Tensor, relation: Tensor, nodes: int) -> Blocks:
    """From three (E,) lists. Runs of nodes that no edge leaves are packed, in order, into blocks."""
    node = torch.arange(nodes, device=sender.device)
    reach = node.scatter_reduce(0, torch.minimum(sender, receiver), torch.maximum(sender, receiver), "amax")
    ends = ((reach.cummax(0).values == node).nonzero()[:, 0] + 1).cpu()
    largest = int(ends.diff(prepend=ends.new_zeros(1)).max())
    if largest > MAX_NODES:
        raise NotCovered(f"a graph spans {largest} nodes, and the fused op takes {MAX_NODES}")
    size = -(-largest // _STEP) * _STEP

    cuts, starts = ends.tolist(), [0]
    while starts[-1] < nodes:
        starts.append(cuts[bisect_right(cuts, starts[-1] + size) - 1])
    first = torch.tensor(starts, device=node.device)
    block = torch.repeat_interleave(first.diff(), output_size=nodes)
    local = node - first[block]
    ends_of = [local.index_select(0, end) for end in (receiver, sender)]
    edges = scatter_edges(
        block.index_select(0, receiver), ends_of[0], ends_of[1], relation, len(starts) - 1, size
    )
    if edges is None:
        raise NotCovered("an edge occurs twice")
    sources = torch.minimum(first[:-1, None] + torch.arange(size, device=node.device), first[1:, None] - 1)
    return Blocks(edges, block * size + local, sources.flatten())
