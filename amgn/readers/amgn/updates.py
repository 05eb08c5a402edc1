"""One hop's updates of the nodes along the schema's groups (Eq. 7-12), on the fused ops."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from amgn.graph.schema import Schema
from amgn.readers.amgn.config import AMGNConfig
from amgn_kernels import (
    GroupUpdate,
    attention_weights,
    hop_update,
    pack_masks,
    relation_attention,
    unpack_edges,
)
from amgn_kernels.reference import node_scores


class PerRelationUpdate(nn.Module):
    """`GroupUpdate` with a projection for each relation, so that a message tells which relation it came by.

        out[i] = nodes[i] + ReLU(sum over links (r, j) of alpha[r, i, j] * proj_weight[r] @ nodes[j])

    Args:
        dim: The nodes' features, D.
        relations: The group's R bits of the edge mask.
    """

    def __init__(self, dim: int, relations: tuple[int, ...]) -> None:
        super().__init__()
        self.relations, self.backend, bound = relations, "auto", dim**-0.5
        self.score_weight = nn.Parameter(torch.empty(len(relations), 2, dim).uniform_(-bound, bound))
        self.proj_weight = nn.Parameter(torch.empty(len(relations), dim, dim).uniform_(-bound, bound))

    def _own(self, edges: Tensor) -> Tensor:
        """`relation_attention` wants relation r at bit r."""
        return pack_masks(unpack_edges(edges, self.relations))

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Update nodes (B, N, D) along edges (B, N, N) uint8. A node with no edge comes back unchanged."""
        values = (nodes @ self.proj_weight.flatten(0, 1).T).unflatten(-1, self.proj_weight.shape[:2])
        scores = node_scores(nodes, self.score_weight)
        values = values.transpose(1, 2)[:, None]
        return (
            nodes + relation_attention(*scores, values, self._own(edges), backend=self.backend)[:, 0].relu()
        )

    def attention_weights(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """The alpha of `forward` on the same arguments: (B, R, N, N), receiver then sender."""
        return attention_weights(*node_scores(nodes, self.score_weight), self._own(edges))[:, 0]


class Updates(nn.ModuleDict):
    """Each group's update by name, run in the order of `config.update_order`."""

    def __init__(self, config: AMGNConfig, schema: Schema) -> None:
        dim, project = config.node_dim, config.projection != "none"
        super().__init__(
            {
                name: PerRelationUpdate(dim, schema.groups[name].bits)
                if name in config.per_relation
                else GroupUpdate(dim, schema.groups[name].bits, project=project)
                for name in dict.fromkeys(config.update_order)
            }
        )
        if config.projection == "global":
            sharing = [update for update in self.values() if isinstance(update, GroupUpdate)]
            for update in sharing:
                update.proj_weight = sharing[0].proj_weight
        self._order = [(name, schema.groups[name].plane) for name in config.update_order]
        self._simultaneous = config.simultaneous
        # Neighbours in the order that read one plane, and have one projection each, are one fused call.
        self._runs = [
            (plane, fused, [name for name, _ in run])
            for (plane, fused), run in groupby(self._order, lambda u: (u[1], u[0] not in config.per_relation))
        ]

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Run every update.

        Args:
            nodes: (B, N, D).
            edges: (planes, B, N, N) uint8.

        Returns:
            The updated nodes, (B, N, D).
        """
        if self._simultaneous:
            return sum((self[name](nodes, edges[plane]) - nodes for name, plane in self._order), nodes)
        for plane, fused, names in self._runs:
            updates: list[Any] = [self[name] for name in names]
            if fused:
                weights = [u.score_weight for u in updates], [u.proj_weight for u in updates]
                groups = [u.relations for u in updates]
                nodes = hop_update(nodes, edges[plane], *weights, groups=groups, backend=updates[0].backend)
            else:
                for update in updates:
                    nodes = update(nodes, edges[plane])
        return nodes

    def links(self, edges: Tensor) -> Iterator[Tensor]:
        """Yield which links each update has, as (B, N, N) booleans."""
        for name, plane in self._order:
            update: Any = self[name]
            yield edges[plane] & sum(1 << bit for bit in update.relations) != 0

    def attention_weights(self, nodes: Tensor, edges: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield each update's group and its (B, R, N, N) alpha, for the same arguments as `forward`."""
        for position, (name, plane) in enumerate(self._order, 1):
            update: Any = self[name]
            yield name, update.attention_weights(nodes, edges[plane])
            if position < len(self._order) and not self._simultaneous:
                nodes = update(nodes, edges[plane])
