"""GATConvE and pyGAT's layer, written from their descriptions: baselines, and stand-ins for `fuse`.

Only the names that checkpoints and callers depend on are the originals'.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import degree, softmax


def mlp(inputs: int, dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, dim), nn.BatchNorm1d(dim), nn.ReLU(), nn.Linear(dim, dim))


def edge_encoder(dim: int, node_types: int, relations: int) -> nn.Sequential:
    """All layers of a reader share one. It reads an edge's relation and its two node types, one-hot."""
    return mlp(relations + 1 + 2 * node_types, dim)


class GATConvE(MessagePassing):
    """QA-GNN's and GreaseLM's layer, which encodes and projects every edge."""

    def __init__(self, dim: int, node_types: int, relations: int, encoder: nn.Module, heads: int = 4) -> None:
        super().__init__(node_dim=0)
        self.emb_dim, self.head_count, self.dim_per_head = dim, heads, dim // heads
        self.n_ntype, self.n_etype, self.edge_encoder = node_types, relations, encoder
        self.linear_key, self.linear_msg = nn.Linear(3 * dim, dim), nn.Linear(3 * dim, dim)
        self.linear_query, self.mlp = nn.Linear(2 * dim, dim), mlp(dim, dim)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_type: Tensor,
        node_type: Tensor,
        node_feature_extra: Tensor,
        return_attention_weights: bool = False,
    ) -> Any:
        nodes = len(x)
        edges = torch.cat([edge_index, torch.arange(nodes, device=x.device).expand(2, -1)], 1)
        relation = F.one_hot(F.pad(edge_type, (0, nodes), value=self.n_etype), self.n_etype + 1)
        described = torch.cat([relation, *F.one_hot(node_type, self.n_ntype)[edges]], 1)
        embedded = self.edge_encoder(described.to(self.linear_key.weight.dtype))

        states = torch.cat([x, node_feature_extra], 1)
        sending, receiving = (states.index_select(0, end) for end in edges)
        products = self.linear_query(sending) * self.linear_key(torch.cat([receiving, embedded], 1))
        scores = products.unflatten(1, (self.head_count, -1)).sum(2) / self.dim_per_head**0.5
        weights = softmax(scores, edges[0], num_nodes=nodes)
        factors = weights * degree(edges[0], nodes, weights.dtype)[edges[0], None]
        sent = self.linear_msg(torch.cat([sending, embedded], 1))
        out = self.mlp(self.propagate(edges, sent=sent, factors=factors, size=(nodes, nodes)))
        return (out, (edges, weights)) if return_attention_weights else out

    def message(self, sent: Tensor, factors: Tensor) -> Tensor:
        return (sent.unflatten(1, (self.head_count, -1)) * factors[..., None]).flatten(1)


class GraphAttentionLayer(nn.Module):
    """One head of pyGAT, in its faster form, which scores nodes and not pairs."""

    def __init__(
        self, inputs: int, dim: int, dropout: float = 0.0, slope: float = 0.2, concat: bool = True
    ) -> None:
        super().__init__()
        self.dropout, self.concat, self.leakyrelu = dropout, concat, nn.LeakyReLU(slope)
        self.W = nn.Parameter(torch.randn(inputs, dim) / inputs**0.5)
        self.a = nn.Parameter(torch.randn(2 * dim, 1) / dim**0.5)

    def forward(self, h: Tensor, adj: Tensor) -> Tensor:
        values = h @ self.W
        receiver, sender = (values @ half for half in self.a.chunk(2))
        scores = torch.where(adj > 0, self.leakyrelu(receiver + sender.T), -1e30)
        out = F.dropout(scores.softmax(1), self.dropout, self.training) @ values
        return F.elu(out) if self.concat else out
