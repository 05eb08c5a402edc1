"""Multi-step asynchronous reasoning over the graph (Section 3.3)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn.graph.schema import Schema
from amgn.nn.masked import masked_softmax
from amgn.readers.amgn.config import AMGNConfig
from amgn.readers.amgn.updates import Updates

_CLUES = {"sentences": "sentence", "entities": "entity"}


class Attention(NamedTuple):
    """The weights of one graph update."""

    hop: int
    group: str
    by_relation: Tensor  # (..., R, N, N), receiver then sender, for the group's R relations

    @property
    def weights(self) -> Tensor:
        """Summed over the relations: (..., N, N)."""
        return self.by_relation.sum(-3)


class Hop(nn.Module):
    """The question gate (Eq. 5-6), then the groups' updates (Eq. 7-12)."""

    def __init__(self, config: AMGNConfig, schema: Schema) -> None:
        super().__init__()
        self.gate = nn.Linear(2 * config.node_dim, config.node_dim, bias=False)
        self.updates = Updates(config, schema)

    def forward(self, nodes: Tensor, question: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        """Take one hop.

        Args:
            nodes: (B, N, D).
            question: (B, D).
            edges: (planes, B, N, N) uint8.

        Returns:
            The gated nodes that the updates began from, and the updated ones. Both are (B, N, D).
        """
        gated = nodes * F.elu(self.gate(torch.cat([nodes, question[:, None].expand_as(nodes)], -1)))
        return gated, self.updates(gated, edges)


class Reasoning(nn.Module):
    """All the hops, with the question reformulated between them."""

    def __init__(self, config: AMGNConfig, schema: Schema) -> None:
        super().__init__()
        self.hops = nn.ModuleList(Hop(config, schema) for _ in range(config.hops))
        dim = config.node_dim
        self.normalize = (
            nn.LayerNorm(dim, elementwise_affine=False) if config.normalize_nodes else nn.Identity()
        )
        # The last hop's question would feed nothing.
        self.gru = nn.GRUCell(dim, dim) if config.reformulate != "none" and config.hops > 1 else None
        self.clue_kind = _CLUES.get(config.reformulate)

    def forward(
        self,
        nodes: Tensor,
        mask: Tensor,
        question: Tensor,
        edges: Tensor,
        slots: Mapping[str, slice],
        trace: list[Tensor] | None = None,
    ) -> Tensor:
        """Reason over a batch of graphs.

        Args:
            nodes: (B, N, D).
            mask: (B, N) bool, false for padding.
            question: (B, D).
            edges: (planes, B, N, N) uint8.
            slots: Where each kind of node lies along N.
            trace: Receives each hop's gated nodes, from which `attention` can recompute the weights.

        Returns:
            The final nodes, (B, N, D).
        """
        nodes, question = self.normalize(nodes), self.normalize(question)
        chosen = slots[self.clue_kind] if self.clue_kind else slice(None)
        for step, hop in enumerate(self.hops):
            if step and self.gru is not None:  # Eq. 13-15
                clues = nodes[:, chosen]
                weights = masked_softmax(question[:, None] @ clues.mT, mask[:, None, chosen])
                question = self.gru((weights @ clues)[:, 0], question)
            gated, updated = hop(nodes, question, edges)
            nodes = self.normalize(updated)
            if trace is not None:
                trace.append(gated)
        return nodes

    def attention(self, trace: Sequence[Tensor], edges: Tensor) -> list[Attention]:
        """The dense weights that a forward pass used, which the fused ops never store.

        Args:
            trace: What that pass recorded. Gradients flow through it, so a loss can use the result.
            edges: That pass's edges.

        Returns:
            Each update's weights in the order that they ran, with the batch first.
        """
        hops: Any = self.hops
        return [
            Attention(number, group, alpha)
            for number, gated in enumerate(trace)
            for group, alpha in hops[number].updates.attention_weights(gated, edges)
        ]
