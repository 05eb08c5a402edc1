"""DFGN's and HGN's attention head, written from its description: a baseline, and a stand-in for `fuse`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class GATSelfAttention(nn.Module):
    """HGN's call. It scores the concatenated states of every pair, once for each edge type."""

    def __init__(self, in_dim: int, dim: int, query_dim: int, types: int, dropout: float = 0.0) -> None:
        super().__init__()

        def weights(rows: int, columns: int) -> nn.ParameterList:
            return nn.ParameterList(torch.randn(rows, columns) / rows**0.5 for _ in range(types))

        self.dropout, self.q_attn = dropout, True
        self.W_type, self.a_type = weights(in_dim, dim), weights(2 * dim, 1)
        self.qattn_W1, self.qattn_W2 = weights(query_dim, 2 * dim), weights(2 * dim, 2 * dim)

    def gates(self, query: Tensor) -> Tensor:
        """(B, Q) -> (B, R, 2 D)"""
        pairs = zip(self.qattn_W1, self.qattn_W2, strict=True)
        return torch.stack([((query @ first).relu() @ second).sigmoid() for first, second in pairs], 1)

    def attend(self, x: Tensor, adj: Tensor, mask: Tensor | None, query: Tensor) -> Tensor:
        states = [F.dropout(x @ weight, self.dropout, self.training) for weight in self.W_type]
        gates = self.gates(query).unbind(1) if self.q_attn else None
        scores = x.new_zeros(adj.shape)
        for r, state in enumerate(states):
            pairs = torch.cat(torch.broadcast_tensors(state[:, :, None], state[:, None]), -1)
            pairs = pairs * gates[r][:, None, None] if gates else pairs
            scores = torch.where(adj == r + 1, (pairs @ self.a_type[r])[..., 0], scores)
        return spread(scores, adj, states[-1], mask)

    def forward(
        self, input_state: Tensor, adj: Tensor, node_mask: Tensor | None = None, query_vec: Any = None
    ) -> Tensor:
        return self.attend(input_state, adj, node_mask, query_vec)


class DFGNAttention(GATSelfAttention):
    def forward(  # type: ignore[override]
        self,
        input_state: Tensor,
        adj: Tensor,
        entity_mask: Tensor,
        adj_mask: Tensor | None = None,
        query_vec: Any = None,
    ) -> Tensor:
        return self.attend(input_state, adj, adj_mask, query_vec)


def spread(scores: Tensor, adj: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Each sender's row of (B, N, N) raw scores decides how its (B, N, D) value is shared out."""
    alpha = F.leaky_relu(scores, 0.2).masked_fill(adj <= 0, torch.finfo(scores.dtype).min).softmax(2)
    return alpha.mT @ (values if mask is None else values * mask)


def factorised(
    layer: GATSelfAttention, x: Tensor, adj: Tensor, mask: Tensor, query: Tensor, *, fold: bool
) -> Tensor:
    """The same maths with a score for each node, not each pair.

    With `fold`, the score vectors also pass through the projections first, as in the fused layer.
    """
    vectors = (layer.gates(query) * torch.cat(list(layer.a_type), 1).T).unflatten(-1, (2, -1)).unbind(1)
    if fold:
        folded = torch.cat([F.linear(v, weight) for v, weight in zip(vectors, layer.W_type, strict=True)], 1)
        halves, values = folded @ x.mT, x @ layer.W_type[-1]
    else:
        states = [x @ weight for weight in layer.W_type]
        halves, values = (
            torch.cat([v @ state.mT for v, state in zip(vectors, states, strict=True)], 1),
            states[-1],
        )
    relation = (adj.long() - 1).clamp(min=0)
    return spread(
        halves[:, 0::2].mT.gather(2, relation) + halves[:, 1::2].gather(1, relation), adj, values, mask
    )
