"""Layers with a matrix for each relation project each "pair" of a node and a relation, not each edge."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from amgn_kernels.adapters.common import NotCovered
from amgn_kernels.ops.bitmask import take
from amgn_kernels.ops.graph_attention.checks import checked_indices
from amgn_kernels.ops.numbering import distinct

_FEW_VALUES = 1 << 16  # This many unused numbers are too few to matter for memory.
_FEW_PRODUCTS = 1 << 25  # This many products on unused pairs cost less than finding the used ones.
_ROWS_PER_COPY = 16  # Copying a matrix costs about as much as multiplying this many rows by it.


class UsedPairs(NamedTuple):
    """A row for each pair that edges touch. Rows come in chunks of one size, each of one relation."""

    row: Tensor  # The row at each given end of each edge.
    node: Tensor  # (rows,). A row that only fills its chunk has a node that is in use.
    relation: Tensor  # (chunks,)

    def transform(self, rows: Tensor, weight: Tensor) -> Tensor:
        """(rows, in) times (R, in, out) matrices, or (R, blocks, in, out) diagonal blocks, in one product."""
        matrices = take(weight, self.relation)
        if weight.ndim == 3:
            return (rows.unflatten(0, (len(matrices), -1)) @ matrices).flatten(0, 1)
        blocks = rows.view(len(matrices), -1, *weight.shape[1:3]).transpose(1, 2)
        return (blocks @ matrices).transpose(1, 2).reshape(len(rows), -1)


def number_pairs(ends: Tensor, relation: Tensor, nodes: int, relations: int) -> tuple[Tensor, ...]:
    """Number the pairs at (..., edges) `ends`, by relation and then by node. Counting them waits for a GPU.

    Returns:
        The checked ends, the pair at each, each pair's `relation * nodes + node`, and each relation's first.
    """
    ends = checked_indices(ends.flatten(), nodes).view_as(ends)
    used, pair = distinct(ends.add(relation, alpha=nodes), nodes * relations)
    return ends, pair, used, torch.searchsorted(used, torch.arange(relations + 1, device=used.device) * nodes)


def used_pairs(ends: Tensor, relation: Tensor, nodes: int, relations: int) -> UsedPairs:
    """Those pairs in chunks. `ends` is not empty."""
    ends, pair, used, starts = number_pairs(ends, relation, nodes, relations)
    mean = -(-len(used) // relations)
    size = min(mean, math.isqrt(2 * _ROWS_PER_COPY * mean))  # This balances the copies against the filling.
    chunks = starts.diff().add_(size - 1).div_(size, rounding_mode="floor")
    row = pair.add_((chunks.cumsum(0).sub_(chunks).mul_(size) - starts[:-1]).take(relation))
    own = torch.repeat_interleave(chunks)
    node = ends.flatten()[0].repeat(len(own) * size).scatter_(0, row.flatten(), ends.flatten())
    return UsedPairs(row, node, own)


def skips_unused(x: Tensor, weight: Tensor, nodes: int, edges: int, ends: int) -> bool:
    """Whether to project only the pairs that lie at this many ends of each edge, with `weight` as above."""
    pairs, inputs = nodes * weight.shape[0], weight.shape[-2]
    width = math.prod(weight.shape[1:]) // inputs
    outgrows_original = pairs > edges * inputs and pairs * width > _FEW_VALUES
    if torch.compiler.is_compiling():  # The number of used pairs would break the graph.
        if outgrows_original:
            raise NotCovered("under torch.compile, it has too few edges for its nodes and relations")
        return False
    if outgrows_original or not x.is_cpu:  # A GPU is bound by its launches first.
        return outgrows_original
    unused = math.exp(-ends * edges / max(pairs, 1))  # Their share, if edges fall at random.
    return unused > 0.2 and unused * pairs * width * (inputs + 32) > _FEW_PRODUCTS
