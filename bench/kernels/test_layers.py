"""Other libraries' layers before and after `fuse`. Whole layers are timed, and every call sorts its edges.

By default layers are timed with backward against their eager form, and a CPU takes three of the graphs.
`--sweep` takes them all, and adds the forward pass alone, the compiled baseline and layer_shapes.py.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.bench import layer_graphs
from amgn_kernels.bench.layer_cases import WIDTHS, Form, measure, original_and_fused, pyg_arguments, pyg_layer
from amgn_kernels.bench.layer_graphs import Graph
from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE
from bench.kernels import layer_shapes
from bench.kernels.layer_tables import MODES, comparisons, targets
from bench.kernels.pair_layers import GATSelfAttention, factorised

pytest.importorskip("torch_geometric")

Timer = Callable[..., None]

_LAYERS = ("GATConv", "GATv2Conv", "TransformerConv", "RGATConv", "DenseGATConv")
_SHORT_RUN = ("knowledge", "HotpotQA", "25 nodes")
_SECONDS = 0.4  # For each point, beyond the least number of rounds.
_SMALL_NODES = 100  # Such a graph gets a compilation of its own, which starts no threads.


@pytest.fixture(scope="module")
def graphs(source: tuple[str, Tensor], rehearse: bool) -> dict[str, Graph]:
    if rehearse:
        return {"25 nodes": layer_graphs.batch([25], layer_graphs.molecule)}
    return layer_graphs.standard(source[1])


@pytest.fixture
def time_layer(results: Results, sweep: bool, rehearse: bool) -> Timer:
    """Measures a layer's forms on its arguments, and saves the rows under the labels of `point`."""

    def run(
        forms: dict[str, Form], arguments: list[Any], point: dict[str, Any], in_float64: bool = False
    ) -> None:
        arguments = [argument.to(DEVICE) for argument in arguments]
        for mode in MODES if sweep else MODES[1:]:
            for row in measure(forms, arguments, mode, 0 if rehearse else _SECONDS, in_float64):
                assert not row["declined"] or point["group"] != "standard"
                results.add("layers", **point, **row)

    return run


def _point(group: str, layer: str, shape: str, title: str, graph: Graph) -> dict[str, Any]:
    return {
        "group": group,
        "layer": layer,
        "shape": shape,
        "graph": title,
        "nodes": graph.nodes,
        "edges": graph.edges,
    }


def _forms_by_graph(
    name: str, width: str, graphs: dict[str, Graph], compiled: bool
) -> Iterator[tuple[str, dict[str, Form]]]:
    """Large graphs share one compilation for changing sizes, which the largest of them shapes."""
    groups = defaultdict(list)
    for title, graph in graphs.items():
        groups[graph.relations if name == "RGATConv" else 0, graph.nodes > _SMALL_NODES].append(title)
    for (relations, large), titles in groups.items():
        forms = original_and_fused(pyg_layer(name, *WIDTHS[width], relations))
        if compiled:
            torch.compiler.reset()
            forms["compiled"] = forms["eager"]._replace(
                call=torch.compile(forms["eager"].module, dynamic=large)
            )
        for title in titles:
            yield title, forms


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", _LAYERS)
def test_pyg(name: str, width: str, time_layer: Timer, graphs: dict[str, Graph], sweep: bool) -> None:
    if not sweep and DEVICE.type == "cpu":
        graphs = {title: graph for title, graph in graphs.items() if title in _SHORT_RUN}
    # Past its limit on recompilations, the compiled form would quietly be the eager one.
    with torch._dynamo.config.patch(recompile_limit=32, fail_on_recompile_limit_hit=True):
        for title, forms in _forms_by_graph(name, width, graphs, sweep):
            if arguments := pyg_arguments(forms["eager"].module, graphs[title]):
                time_layer(
                    forms,
                    arguments,
                    _point("standard", name, width, title, graphs[title]),
                )


def test_other_shapes(time_layer: Timer, sweep: bool, rehearse: bool) -> None:
    if not sweep and not rehearse:
        pytest.skip("needs --sweep")
    for shape in layer_shapes.SHAPES:
        if rehearse and shape.graph != "5 nodes":
            continue
        graph = layer_shapes.GRAPHS[shape.graph]()
        forms = original_and_fused(pyg_layer(shape.layer, *shape.widths, graph.relations, **shape.options))
        if arguments := pyg_arguments(forms["eager"].module, graph):
            time_layer(
                forms,
                arguments,
                _point("other", shape.layer, shape.title, shape.graph, graph),
            )


def test_gat_conv_e(time_layer: Timer, graphs: dict[str, Graph], rehearse: bool) -> None:
    from bench.kernels.reader_layers import GATConvE, edge_encoder

    title, dim = ("25 nodes", 8) if rehearse else ("knowledge", 200)
    graph = graphs[title]
    forms = original_and_fused(GATConvE(dim, 4, graph.relations, edge_encoder(dim, 4, graph.relations)))
    x, extra = torch.randn(2, graph.nodes, dim)
    arguments = [x, graph.edge_index, graph.edge_type, torch.randint(4, (graph.nodes,)), extra]
    # In float32, the original's BatchNorm over all edges is further from the truth than the check allows.
    time_layer(forms, arguments, _point("readers", "GATConvE", f"{dim} wide", title, graph), in_float64=True)


@pytest.mark.parametrize("title", ["citations", "25 nodes"])
def test_pygat(title: str, time_layer: Timer, graphs: dict[str, Graph]) -> None:
    from bench.kernels.reader_layers import GraphAttentionLayer

    if title not in graphs:
        pytest.skip("too large for a rehearsal")
    graph, forms = graphs[title], original_and_fused(GraphAttentionLayer(1433, 8))
    arguments = [torch.randn(graph.nodes, 1433), graph.adjacency()[0] + torch.eye(graph.nodes)]
    time_layer(forms, arguments, _point("readers", "pyGAT", "1433 to 8", title, graph))


def test_hgn(time_layer: Timer, results: Results, source: tuple[str, Tensor], rehearse: bool) -> None:
    count, nodes, dim, types = (1, 105, 8, 8) if rehearse else (8, 105, 300, 8)
    linked = F.pad(source[1][:count], (0, nodes, 0, nodes))[:, :nodes, :nodes] != 0
    # HGN gives each node a self loop, of the last type.
    adj = torch.where(
        torch.eye(nodes, dtype=torch.bool), types, linked * torch.randint(1, types, linked.shape)
    )
    x = torch.randn(len(adj), nodes, dim)
    layer = GATSelfAttention(dim, dim, dim, types)
    forms = original_and_fused(layer) | {
        "factorised": Form(layer, partial(factorised, layer, fold=False)),
        "factorised and folded": Form(layer, partial(factorised, layer, fold=True)),
    }
    arguments = [x, adj.float(), torch.ones_like(x[..., :1]), torch.randn_like(x[:, 0])]
    point = {"group": "readers", "layer": "HGN", "shape": f"{dim} wide", "graph": f"{len(adj)} of HotpotQA"}
    time_layer(forms, arguments, point | {"nodes": len(adj) * nodes, "edges": int(adj.count_nonzero())})
    found = comparisons(results.suites["layers"])[-1]
    for form, target in (("eager", 20), ("factorised", 2)) if DEVICE.type == "cpu" else ():
        results.at_least(f"HGN, {form} / fused", found.ms[form] / found.ms["fused"], target)
    results.at_least("HGN, peak memory, original / fused", found.memory, 20)


def test_targets(results: Results) -> None:
    for what, measured, least, where in targets(comparisons(results.suites["layers"]), DEVICE.type == "cpu"):
        results.at_least(f"{what} ({where})" if where else what, measured, least)
