"""Multi-step asynchronous reasoning over the graph (Section 3.3)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn.config import GraphConfig
from amgn.graph.relations import group_relations
from amgn.nn.masked import masked_softmax
from amgn.readers.amgn.config import AMGNConfig
from amgn_kernels import GroupUpdate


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
        self.updates = nn.ModuleDict(updates)

    def forward(
        self, nodes: Tensor, question: Tensor, edges: Tensor, attention: list[Attention] | None = None
    ) -> Tensor:
        """(B, N, D), (B, D), (B, N, N) -> (B, N, D). Each update's weights are added to `attention`."""
        gated = nodes * F.elu(self.gate(torch.cat([nodes, question[:, None].expand_as(nodes)], -1)))
        nodes = gated
        for group, update in self.updates.items():
            if attention is not None:
                assert isinstance(update, GroupUpdate)
                weights = update.attention_weights(gated if self.simultaneous else nodes, edges)
                attention.append(Attention(self.number, group, weights.sum(1)))
            nodes = nodes + (update(gated, edges) - gated) if self.simultaneous else update(nodes, edges)
        return nodes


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
