"""Layers and graphs unlike the standard ones, to show whether the speed holds beyond them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from amgn_kernels.bench.layer_graphs import (
    Graph,
    batch,
    complete,
    molecule,
    shuffled,
    star,
    uniform,
    with_hubs,
)


class Shape(NamedTuple):
    layer: str
    widths: tuple[int, int, int]  # Input features, heads, and channels of a head.
    options: dict[str, Any]
    graph: str

    @property
    def title(self) -> str:
        return ", ".join(
            ["{} to {} x {}".format(*self.widths), *(f"{k}={v}" for k, v in self.options.items())]
        )


GRAPHS: dict[str, Callable[[], Graph]] = {
    "citations": lambda: batch([2708], with_hubs(3.9, 0.6)),
    "64 molecules": lambda: batch(torch.randint(12, 39, (64,)).tolist(), molecule),
    "4 graphs of 50 nodes": lambda: batch([50] * 4, uniform(3)),
    "16 complete graphs of 60 nodes": lambda: batch([60] * 16, complete),
    "a complete graph of 500 nodes": lambda: batch([500], complete),
    "16 graphs of 100 nodes, 20% linked": lambda: batch([100] * 16, uniform(22)),
    "a star of 50,000 nodes": lambda: batch([50_000], star),
    "30,000 nodes, 3,000 edges": lambda: batch([30_000], uniform(0.1)),
    "10,000 nodes, shuffled edges": lambda: shuffled(batch([10_000], uniform(8))),
    "3,000 nodes, 200 relations": lambda: batch([3000], with_hubs(3, 0.7), relations=200),
    "5 nodes": lambda: batch([5], molecule),
}

SHAPES = [
    Shape("GATConv", (1433, 8, 8), {}, "citations"),
    Shape("GATConv", (64, 1, 7), {"concat": False}, "citations"),
    Shape("GATConv", (64, 4, 16), {"edge_dim": 4}, "64 molecules"),
    Shape("GATConv", (256, 4, 256), {"residual": True}, "64 molecules"),
    Shape("GATConv", (32, 2, 1), {}, "a star of 50,000 nodes"),
    Shape("GATConv", (64, 2, 32), {"add_self_loops": False}, "30,000 nodes, 3,000 edges"),
    Shape("GATv2Conv", (50, 3, 20), {"edge_dim": 10}, "10,000 nodes, shuffled edges"),
    Shape("GATv2Conv", (300, 6, 50), {"edge_dim": 300, "concat": False}, "64 molecules"),
    Shape("GATv2Conv", (32, 16, 2), {"share_weights": True}, "16 complete graphs of 60 nodes"),
    Shape("GATv2Conv", (8, 2, 4), {"edge_dim": 2}, "5 nodes"),
    Shape("TransformerConv", (1024, 4, 256), {"edge_dim": 1024}, "4 graphs of 50 nodes"),
    Shape("TransformerConv", (64, 8, 8), {"edge_dim": 16, "beta": True}, "16 complete graphs of 60 nodes"),
    Shape("TransformerConv", (96, 2, 48), {}, "30,000 nodes, 3,000 edges"),
    Shape("RGATConv", (32, 2, 16), {"num_bases": 8}, "3,000 nodes, 200 relations"),
    Shape("RGATConv", (16, 2, 8), {"attention_mechanism": "within-relation"}, "64 molecules"),
    Shape("RGATConv", (16, 1, 16), {}, "30,000 nodes, 3,000 edges"),
    Shape("RGATConv", (8, 1, 8), {}, "5 nodes"),
    Shape("DenseGATConv", (64, 1, 64), {}, "16 complete graphs of 60 nodes"),
    Shape("DenseGATConv", (64, 4, 16), {}, "16 complete graphs of 60 nodes"),
    Shape("DenseGATConv", (128, 1, 128), {}, "a complete graph of 500 nodes"),
    Shape("DenseGATConv", (64, 2, 64), {}, "16 graphs of 100 nodes, 20% linked"),
]
