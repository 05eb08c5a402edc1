"""Knowledge-graph layers and models, written from their descriptions: baselines, and stand-ins for `fuse`.

Only the names that checkpoints and callers depend on are the originals'.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.nn import HGTConv, MessagePassing
from torch_geometric.utils import scatter, softmax


class GeneralizedRelationalConv(MessagePassing):
    """NBFNet's and ULTRA's layer, with its two paths. `relations` are "own", "query" or "given"."""

    eps = 1e-6

    def __init__(
        self, dim: int, types: int, message: str = "distmult", reduce: str = "sum", relations: str = "own"
    ) -> None:
        super().__init__()
        self.input_dim = self.query_input_dim = dim
        self.num_relation, self.message_func, self.aggregate_func = types, message, reduce
        self.dependent, self.project_relations = relations == "query", relations == "given"
        self.linear, self.layer_norm = nn.Linear(dim * (13 if reduce == "pna" else 2), dim), nn.LayerNorm(dim)
        self.relation: Any = nn.Embedding(types, dim) if relations == "own" else None
        if self.dependent:
            self.relation_linear = nn.Linear(dim, types * dim)
        if self.project_relations:
            self.relation_projection = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim))

    def forward(
        self,
        input: Tensor,
        query: Tensor,
        boundary: Tensor,
        edge_index: Tensor,
        edge_type: Tensor,
        size: Any,
        edge_weight: Any = None,
    ) -> Tensor:
        if self.dependent:
            table = self.relation_linear(query).unflatten(1, (self.num_relation, -1))
        elif self.project_relations:
            table = self.relation_projection(self.relation)
        else:
            table = self.relation.weight.expand(len(query), -1, -1)
        weight = input.new_ones(len(edge_type)) if edge_weight is None else edge_weight
        return self.propagate(
            edge_index, size, x=input, table=table, start=boundary, kind=edge_type, weight=weight
        )

    def propagate(self, edge_index: Tensor, size: Any = None, **given: Any) -> Tensor:
        if self.message_func == "rotate" or given["weight"].requires_grad:
            return super().propagate(edge_index, size, **given)
        return self.update(self.message_and_aggregate(edge_index, **given), given["x"])

    def message(self, x_j: Tensor, table: Tensor, kind: Tensor, weight: Tensor) -> Tensor:
        rows = table.index_select(1, kind)
        if self.message_func != "rotate":
            return (x_j * rows if self.message_func == "distmult" else x_j + rows) * weight[:, None]
        turned = torch.complex(*x_j.chunk(2, 2)) * torch.complex(*rows.chunk(2, 2))
        return torch.cat([turned.real, turned.imag], 2) * weight[:, None]

    def aggregate(self, inputs: Tensor, index: Tensor, start: Tensor) -> Tensor:
        loops = torch.arange(start.shape[1], device=index.device)
        return scatter(
            torch.cat([inputs, start], 1), torch.cat([index, loops]), 1, len(loops), self.aggregate_func
        )

    def message_and_aggregate(
        self, edge_index: Tensor, x: Tensor, table: Tensor, start: Tensor, kind: Tensor, weight: Tensor
    ) -> Tensor:
        from bench.kernels.rspmm import generalized_rspmm

        def over_edges(how: str, power: int = 1) -> Tensor:
            rows = [(t.square() if power == 2 else t).transpose(0, 1).flatten(1) for t in (table, x)]
            product = "mul" if self.message_func == "distmult" else "add"
            out = generalized_rspmm(edge_index, kind, weight, rows[0], rows[1], how, product)
            return out.unflatten(1, (len(x), -1)).transpose(0, 1)

        if self.aggregate_func == "max":
            return over_edges("max").maximum(start)
        total = over_edges("add") + start
        if self.aggregate_func == "sum":
            return total
        count = 1.0 + torch.bincount(edge_index[1], minlength=x.shape[1])[:, None]
        if self.aggregate_func == "mean":
            return total / count
        spread = ((over_edges("add", 2) + start.square()) / count - (total / count).square()).clamp(self.eps)
        four = (
            total / count,
            over_edges("max").maximum(start),
            over_edges("min").minimum(start),
            spread.sqrt(),
        )
        busy = count.log() / count.log().mean()
        return torch.stack(
            [part * factor for part in four for factor in (1, busy, 1 / busy.clamp(0.01))], 3
        ).flatten(2)

    def update(self, received: Tensor, x: Tensor) -> Tensor:
        return self.layer_norm(self.linear(torch.cat([x, received], 2))).relu()


class BellmanFord(nn.Module):
    """Shaped like ULTRA's model of entities: six layers of width 64 that score a triple's tails."""

    def __init__(self, types: int, dim: int = 64, depth: int = 6) -> None:
        super().__init__()
        self.relations = nn.Embedding(types, dim)
        self.layers = nn.ModuleList(
            GeneralizedRelationalConv(dim, types, relations="given") for _ in range(depth)
        )
        self.score = nn.Sequential(nn.Linear(2 * dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, 1))

    def forward(
        self,
        edge_index: Tensor,
        edge_type: Tensor,
        nodes: int,
        head: Tensor,
        asked: Tensor,
        candidates: Tensor,
    ) -> Tensor:
        """(batch,) heads and relations, and (batch, candidates) nodes -> their scores."""
        query, each = self.relations(asked), torch.arange(len(head), device=head.device)
        state = start = query.new_zeros(len(head), nodes, query.shape[1]).index_put((each, head), query)
        given, weight = self.relations.weight + query[:, None], query.new_ones(len(edge_type))
        layer: Any
        for layer in self.layers:
            layer.relation = given
            state = state + layer(state, query, start, edge_index, edge_type, (nodes, nodes), weight)
        found = state[each[:, None], candidates]
        return self.score(torch.cat([found, query[:, None].expand_as(found)], 2))[..., 0]


class HGT(nn.Module):
    """Two layers of width 64 with two heads, as in PyG's example, that classify the nodes of each type."""

    def __init__(self, metadata: Any, dim: int = 64, classes: int = 4) -> None:
        super().__init__()
        self.embed = nn.ModuleDict({kind: nn.Linear(dim, dim) for kind in metadata[0]})
        self.convs = nn.ModuleList(HGTConv(dim, dim, metadata, heads=2) for _ in range(2))
        self.classify = nn.Linear(dim, classes)

    def forward(self, x_dict: Mapping[str, Tensor], edge_index_dict: Any) -> Tensor:
        x_dict = {kind: self.embed[kind](x).relu() for kind, x in x_dict.items()}
        for conv in self.convs:
            x_dict = conv(x_dict, edge_index_dict)
        return torch.cat([self.classify(x) for x in x_dict.values()])


class AMGNOnPyG(MessagePassing):
    """An `AMGNConv`'s weights, run as a user of PyG would write that layer."""

    def __init__(self, layer: Any) -> None:
        super().__init__(node_dim=0)
        self.layer, types = layer, 1 + max(max(group.relations) for group in layer.children())
        places = torch.full((len(list(layer.children())), types), -1)
        for row, group in zip(places, layer.children(), strict=True):
            row[list(group.relations)] = torch.arange(len(group.relations))
        self.places: Tensor
        self.register_buffer("places", places)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        for group, places in zip(self.layer.children(), self.places, strict=True):
            place = places[edge_type]
            (own,) = (place >= 0).nonzero().unbind(1)
            ends, place, weight = edge_index[:, own], place[own], group.score_weight
            # Scoring each node for each relation is faster, unless that outgrows the edges' rows.
            if len(x) * len(weight) <= len(own) * x.shape[1]:
                table, at = F.linear(x, weight.flatten(0, 1)).flatten(), 2 * (ends * len(weight) + place)
                score = table.index_select(0, at[1]) + table.index_select(0, at[0] + 1)
            else:
                score = (x[ends.flip(0).T] * weight[place]).sum((1, 2))
            received = self.propagate(ends, x=x, score=score, size=None)
            x = x + F.linear(received, group.proj_weight).relu()
        return x

    def message(self, x_j: Tensor, score: Tensor, index: Tensor, size_i: int) -> Tensor:
        return x_j * softmax(F.leaky_relu(score, self.layer.negative_slope), index, num_nodes=size_i)[:, None]
