"""Multi-step asynchronous reasoning over the graph (Section 3.3)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn.config import GraphConfig
from amgn.graph.relations import group_relations
from amgn.nn.masked import masked_softmax
from amgn.readers.amgn.config import AMGNConfig
from amgn_kernels import GroupUpdate, HopUpdate


class Attention(NamedTuple):
    """The weights of one graph update, summed over its relations."""

    hop: int
    group: str
    weights: Tensor  # (..., N, N), receiver then sender


class Hop(nn.Module):
    """The question gate (Eq. 5-6), then one update for each group (Eq. 7-12)."""

    def __init__(self, config: AMGNConfig, graph: GraphConfig, number: int = 0) -> None:
        super().__init__()
        dim = config.node_dim
        self.number, self.simultaneous = number, config.simultaneous
        self.gate = nn.Linear(2 * dim, dim, bias=False)
        updates: dict[str, GroupUpdate] = {
            group: GroupUpdate(
                dim, group_relations(group, plus=graph.plus), project=config.projection != "none"
            )
            for group in config.update_order
        }
        if config.projection == "global":
            for update in updates.values():
                update.proj_weight = updates[config.update_order[0]].proj_weight
        self.updates = HopUpdate(updates)

    def forward(
        self, nodes: Tensor, question: Tensor, edges: Tensor, attention: list[Attention] | None = None
    ) -> Tensor:
        """(B, N, D), (B, D), (B, N, N) -> (B, N, D). Each update's weights are added to `attention`."""
        gated = nodes * F.elu(self.gate(torch.cat([nodes, question[:, None].expand_as(nodes)], -1)))
        if attention is not None:
            weights = self._attention_weights(gated, edges)
            attention += [Attention(self.number, group, alpha.sum(1)) for group, alpha in weights.items()]
        if self.simultaneous:
            return sum((update(gated, edges) - gated for update in self.updates.values()), gated)
        return self.updates(gated, edges)

    def _attention_weights(self, nodes: Tensor, edges: Tensor) -> dict[str, Tensor]:
        if not self.simultaneous:
            return self.updates.attention_weights(nodes, edges)
        updates: Any = self.updates
        return {group: update.attention_weights(nodes, edges) for group, update in updates.items()}


class Reasoning(nn.Module):
    def __init__(self, config: AMGNConfig, graph: GraphConfig) -> None:
        super().__init__()
        self.hops = nn.ModuleList(Hop(config, graph, number) for number in range(config.hops))
        dim = config.node_dim
        self.normalize = (
            nn.LayerNorm(dim, elementwise_affine=False) if config.normalize_nodes else nn.Identity()
        )
        # The last hop's question would feed nothing.
        self.gru = nn.GRUCell(dim, dim) if config.reformulate != "none" and config.hops > 1 else None
        self.clues = {
            "sentences": slice(graph.max_entities, None),
            "entities": slice(graph.max_entities),
        }.get(config.reformulate, slice(None))

    def forward(
        self,
        nodes: Tensor,
        mask: Tensor,
        question: Tensor,
        edges: Tensor,
        attention: list[Attention] | None = None,
    ) -> Tensor:
        """(B, N, D), (B, N) bool, (B, D), (B, N, N) -> (B, N, D)."""
        nodes, question = self.normalize(nodes), self.normalize(question)
        for step, hop in enumerate(self.hops):
            if step and self.gru is not None:  # Eq. 13-15
                clues = nodes[:, self.clues]
                weights = masked_softmax(question[:, None] @ clues.mT, mask[:, None, self.clues])
                question = self.gru((weights @ clues)[:, 0], question)
            nodes = self.normalize(hop(nodes, question, edges, attention))
        return nodes
