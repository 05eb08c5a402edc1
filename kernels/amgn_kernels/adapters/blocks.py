"""Cutting PyG's one block-diagonal graph into a padded batch of small ones, from its edges alone."""

from bisect import bisect_right
from dataclasses import dataclass

import torch
from torch import Tensor

from amgn_kernels.backends import MAX_NODES
from amgn_kernels.edges import scatter_edges

_STEP = 16  # Blocks are a multiple of this, so that few sizes occur.


class NotCovered(Exception):
    """The fused op cannot express this call. The message says why."""


@dataclass(frozen=True)
class Blocks:
    edges: Tensor  # (B, N, N) uint8
    slots: Tensor  # (nodes,): each node's place among the B N

    def pad(self, rows: Tensor) -> Tensor:
        """(nodes, ...) -> (B, N, ...)"""
        graphs, size, _ = self.edges.shape
        padded = rows.new_zeros(graphs * size, *rows.shape[1:]).index_copy_(0, self.slots, rows)
        return padded.unflatten(0, (graphs, size))

    def unpad(self, padded: Tensor) -> Tensor:
        """(B, N, ...) -> (nodes, ...)"""
        return padded.flatten(0, 1).index_select(0, self.slots)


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
    return Blocks(edges, block * size + local)
