"""Seeded graphs of the kinds that attention layers are used on, as PyG batches them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amgn_kernels.ops.bitmask import unpack_edges

RELATIONS = 6  # As in HotpotQA's graphs. Graphs that have no relations of their own get this many.


class Graph(NamedTuple):
    sizes: Tensor  # (graphs,): their nodes
    edge_index: Tensor  # (2, edges)
    edge_type: Tensor  # (edges,)
    relations: int = RELATIONS

    @property
    def nodes(self) -> int:
        return int(self.sizes.sum())

    @property
    def edges(self) -> int:
        return len(self.edge_type)

    def adjacency(self) -> Tensor:
        """(graphs, largest, largest), receiver then sender, padded."""
        graph = torch.repeat_interleave(self.sizes)
        local = torch.arange(self.nodes) - (self.sizes.cumsum(0) - self.sizes)[graph]
        sender, receiver = self.edge_index
        adj = torch.zeros(len(self.sizes), *[int(self.sizes.max())] * 2)
        adj[graph[sender], local[receiver], local[sender]] = 1
        return adj


def batch(sizes: Sequence[int], make: Callable[[int], Tensor], relations: int = RELATIONS) -> Graph:
    """One graph from `make(nodes)` for each size. Edges are sorted by sender, as in PyG's data sets."""
    counts = torch.tensor(sizes)
    starts = (counts.cumsum(0) - counts).tolist()
    edge_index = torch.cat([make(size) + start for size, start in zip(sizes, starts, strict=True)], 1)
    edge_index = edge_index[:, (edge_index[0] * sum(sizes) + edge_index[1]).argsort()]
    return Graph(counts, edge_index, torch.randint(relations, edge_index.shape[1:]), relations)


def _both_ways(pairs: Tensor) -> Tensor:
    return torch.cat([pairs, pairs.flip(0)], 1)


def molecule(atoms: int) -> Tensor:
    """A tree of near neighbours, with a ring for every nine atoms."""
    atom, closing = torch.arange(1, atoms), torch.arange(5, max(atoms, 5), 9)
    bonds = torch.stack([atom, (atom - torch.randint(1, 3, atom.shape)).clamp(min=0)])
    return _both_ways(torch.cat([bonds, torch.stack([closing, closing - 5])], 1))


def uniform(degree: float) -> Callable[[int], Tensor]:
    return lambda nodes: _both_ways(torch.randint(nodes, (2, round(nodes * degree / 2))))


def with_hubs(degree: float, exponent: float) -> Callable[[int], Tensor]:
    """One end of each pair is drawn by Zipf's law."""

    def make(nodes: int) -> Tensor:
        pairs = round(nodes * degree / 2)
        popular = torch.multinomial((torch.randperm(nodes) + 1.0) ** -exponent, pairs, replacement=True)
        return _both_ways(torch.stack([popular, torch.randint(nodes, (pairs,))]))

    return make


def complete(nodes: int) -> Tensor:
    return _both_ways(torch.triu_indices(nodes, nodes, 1))


def star(nodes: int) -> Tensor:
    leaves = torch.arange(1, nodes)
    return _both_ways(torch.stack([leaves, torch.zeros_like(leaves)]))


def shuffled(graph: Graph) -> Graph:
    order = torch.randperm(graph.edges)
    return graph._replace(edge_index=graph.edge_index[:, order], edge_type=graph.edge_type[order])


def from_bitmask(edges: Tensor) -> Graph:
    """(B, N, N) graphs without their padding nodes. A pair with two relations is two edges."""
    real = edges.any(2) | edges.any(1)
    number = real.flatten().cumsum(0).view_as(real) - 1
    graph, sender, receiver, kind = (
        unpack_edges(edges, range(RELATIONS)).permute(0, 3, 2, 1).nonzero().unbind(1)
    )
    return Graph(real.sum(1), torch.stack([number[graph, sender], number[graph, receiver]]), kind)


def standard(hotpot: Tensor) -> dict[str, Graph]:
    """The benchmark's graphs, the largest first, given (B, N, N) of HotpotQA's."""
    torch.manual_seed(0)
    return {
        "hubs": batch([20_000], with_hubs(20, 1.0)),
        "knowledge": batch([200] * 32, with_hubs(10, 0.7), relations=38),
        "molecules": batch(torch.randint(12, 39, (256,)).tolist(), molecule),
        "citations": batch([2708], with_hubs(3.9, 0.6)),
        "skewed": batch([500] + [5] * 500, uniform(4)),
        "HotpotQA": from_bitmask(hotpot[:32]),
        "25 nodes": batch([25], molecule),
    }
