"""The graphs and the contenders for the layers of knowledge graphs and heterogeneous graphs."""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg

from amgn_kernels import AMGNConv, graph_aggregate
from amgn_kernels.bench.layer_cases import WIDTHS, Form, fits, original_and_fused
from amgn_kernels.bench.layer_graphs import Graph, batch, shuffled, with_hubs
from amgn_kernels.bench.timing import DEVICE
from bench.kernels.relational_layers import AMGNOnPyG

Case = tuple[dict[str, Form], list[Any]]  # The forms, and their arguments.

NODE_TYPES = {"paper": 0.5, "author": 0.4, "venue": 0.1}  # With their shares of the nodes.
EDGE_TYPES = [
    ("author", "writes", "paper"),
    ("paper", "by", "author"),
    ("paper", "cites", "paper"),
    ("venue", "prints", "paper"),
    ("paper", "in", "venue"),
    ("author", "knows", "author"),
]


class Size(NamedTuple):
    nodes: int
    edges: int
    relations: int

    @property
    def title(self) -> str:
        return f"{self.edges:,} edges"

    def graph(self) -> Graph:
        """With hubs, and with its edges in no order."""
        return shuffled(batch([self.nodes], with_hubs(self.edges / self.nodes, 0.6), self.relations))

    def typed(self) -> tuple[list[int], Tensor]:
        """The nodes of each type, and (2, edges) in a run for each edge type, numbered by type."""
        counts = {kind: round(share * self.nodes) for kind, share in NODE_TYPES.items()}
        runs = self.graph().edge_index.tensor_split(len(EDGE_TYPES), 1)
        limits = [torch.tensor([[counts[source]], [counts[target]]]) for source, _, target in EDGE_TYPES]
        return list(counts.values()), torch.cat(
            [run % limit for run, limit in zip(runs, limits, strict=True)], 1
        )


SIZES = [
    Size(12_000, 500_000, 200),
    Size(40_000, 90_000, 22),
    Size(3_000, 20_000, 34),
    Size(700, 2_000, 12),
    Size(40, 100, 4),
]
# FB15k-237 with its inverse edges, and a smaller graph of ULTRA's kind, each with its batch.
ULTRA_SHAPES = {Size(14_541, 544_230, 474): 4, Size(2_000, 16_000, 360): 16}


def as_dicts(x: Tensor, edge_index: Tensor, counts: list[int]) -> tuple[dict[str, Tensor], dict[Any, Tensor]]:
    """What `Size.typed` gives, as PyG's heterogeneous layers take it."""
    runs = [run.contiguous() for run in edge_index.tensor_split(len(EDGE_TYPES), 1)]
    return dict(zip(NODE_TYPES, x.split(counts), strict=True)), dict(zip(EDGE_TYPES, runs, strict=True))


def _on_dicts(layer: Any, counts: list[int], x: Tensor, edge_index: Tensor) -> Tensor:
    return torch.cat(list(layer(*as_dicts(x, edge_index, counts)).values()))


def pyg_case(name: str, width: str, size: Size, compiled: bool) -> Case | None:
    """None if the original would not fit in memory."""
    (dim, heads, _), on_dicts = WIDTHS[width], "RGCN" not in name
    if not fits(4 * size.edges * dim * (3 * dim if name == "FastRGCNConv" else 8)):
        return None
    options = (
        {"metadata": (list(NODE_TYPES), EDGE_TYPES), "heads": heads}
        if on_dicts
        else {"num_relations": size.relations}
    )
    forms = original_and_fused(getattr(pyg, name)(dim, dim, **options))
    if compiled:
        forms["compiled"] = forms["eager"]._replace(call=torch.compile(forms["eager"].module, dynamic=True))
    x = torch.randn(size.nodes, dim)
    if not on_dicts:
        return forms, [x, *size.graph()[1:3]]
    counts, edge_index = size.typed()
    return {key: form._replace(call=partial(_on_dicts, form.call, counts)) for key, form in forms.items()}, [
        x,
        edge_index,
    ]


def amgn_case(dim: int, size: Size) -> Case:
    """Three groups share the relations."""
    layer = AMGNConv(dim, [range(first, size.relations, 3) for first in range(3)]).to(DEVICE)
    plain = AMGNOnPyG(copy.deepcopy(layer)).to(DEVICE)
    return {"fused": Form(layer, layer), "eager": Form(plain, plain)}, [
        torch.randn(size.nodes, dim),
        *size.graph()[1:3],
    ]


def _scatter(relation: Tensor, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
    """The fastest plain form: the batch moves into the rows, so that each edge is one long row."""
    rows, table = (tensor.transpose(0, 1).flatten(1) for tensor in (x, relation))
    messages = rows.index_select(0, edge_index[0]) * table.index_select(0, edge_type)
    summed = torch.zeros_like(rows).scatter_add_(0, edge_index[1][:, None].expand_as(messages), messages)
    return summed.unflatten(1, (len(x), -1)).transpose(0, 1)


def aggregate_case(size: Size, items: int, compiled: bool, dim: int = 64) -> Case:
    """ULTRA's sum of products."""
    weights = nn.ParameterList([torch.randn(items, size.relations, dim, device=DEVICE)])
    calls: dict[str, Any] = {
        "fused": lambda x, edges, kinds: graph_aggregate(x, edges, relation=weights[0], edge_type=kinds),
        "eager": partial(_scatter, weights[0]),
    }
    if compiled:
        calls["compiled"] = partial(torch.compile(_scatter, dynamic=False), weights[0])
    forms = {name: Form(weights, call) for name, call in calls.items()}
    return forms, [torch.randn(items, size.nodes, dim), *size.graph()[1:3]]
