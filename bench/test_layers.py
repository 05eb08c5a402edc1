"""Other libraries' layers before and after `fuse`. Whole layers are timed, and every call sorts its edges."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE
from bench import layer_graphs
from bench.layer_cases import MODES, Form, measure, original_and_fused, pyg_arguments, pyg_layer
from bench.layer_graphs import Graph
from bench.pair_layers import GATSelfAttention, factorised

_LAYERS = ("GATConv", "GATv2Conv", "TransformerConv", "RGATConv", "DenseGATConv")
_WIDTHS = {"narrow": (16, 1, 16), "wide": (128, 4, 32)}  # Input features, heads, and channels of a head.
_SECONDS = 0.4  # For each point, beyond the least number of rounds.
_SMALL_NODES = 100  # Such a graph gets a compilation of its own, which starts no threads.
_NOISE_MB = 0.5  # Resident memory is not measured more finely than this.


@pytest.fixture(scope="module")
def graphs(source: tuple[str, Tensor], rehearse: bool) -> dict[str, Graph]:
    return (
        {"25 nodes": layer_graphs.batch([25], layer_graphs.molecule)}
        if rehearse
        else layer_graphs.standard(source[1])
    )


@pytest.fixture(scope="module")
def points() -> list[dict[str, Any]]:
    """The ratios at every point of PyG's layers so far."""
    return []


def _record(results: Results, rows: list[dict[str, Any]], **point: Any) -> dict[str, dict[str, Any]]:
    for row in rows:
        results.add("layers", **point, **row)
    return {row["form"]: row for row in rows}


def _forms_by_graph(
    name: str, width: str, graphs: dict[str, Graph], compiled: bool
) -> Iterator[tuple[str, dict[str, Form]]]:
    """Large graphs share one compilation for changing sizes, which the largest of them shapes."""
    groups = defaultdict(list)
    for title, graph in graphs.items():
        groups[graph.relations if name == "RGATConv" else 0, graph.nodes > _SMALL_NODES].append(title)
    for (relations, large), titles in groups.items():
        forms = original_and_fused(pyg_layer(name, *_WIDTHS[width], relations))
        if compiled:
            torch.compiler.reset()
            forms["compiled"] = forms["eager"]._replace(
                call=torch.compile(forms["eager"].module, dynamic=large)
            )
        for title in titles:
            yield title, forms


@pytest.mark.parametrize("width", _WIDTHS)
@pytest.mark.parametrize("name", _LAYERS)
def test_pyg(
    name: str,
    width: str,
    results: Results,
    graphs: dict[str, Graph],
    points: list[dict[str, Any]],
    rehearse: bool,
) -> None:
    pytest.importorskip("torch_geometric")
    # Past its limit on recompilations, the compiled form would quietly be the eager one.
    with torch._dynamo.config.patch(recompile_limit=32, fail_on_recompile_limit_hit=True):
        for title, forms in _forms_by_graph(
            name, width, graphs, not rehearse or (name, width) == ("TransformerConv", "narrow")
        ):
            graph, arguments = graphs[title], pyg_arguments(forms["eager"].module, graphs[title])
            if arguments is None:
                continue
            for mode in MODES:
                rows = measure(forms, arguments, mode, 0 if rehearse else _SECONDS)
                found = _record(
                    results, rows, layer=name, width=width, graph=title, nodes=graph.nodes, edges=graph.edges
                )
                points.append(
                    {
                        "layer": name,
                        "mode": mode,
                        "label": f"{name} {width}, {title}, {mode}",
                        "dense": graph.edges >= 10 * graph.nodes,
                        "speed": min(row["ms"] for row in rows if row["form"] != "fused")
                        / found["fused"]["ms"],
                        "memory": max(found["eager"]["peak_mb"], _NOISE_MB)
                        / max(found["fused"]["peak_mb"], _NOISE_MB),
                    }
                )


def test_pyg_targets(results: Results, points: list[dict[str, Any]]) -> None:
    """Speed is against the faster of eager and compiled PyG, and memory against eager PyG."""
    if not points:
        pytest.skip("no PyG layer was timed")
    mean = statistics.geometric_mean(point["speed"] for point in points if point["mode"] != "forward")
    results.at_least("PyG layers with backward, geometric mean of original / fused", mean, 3)
    if DEVICE.type != "cpu":
        return
    dense = [point for point in points if point["dense"]]
    for what, ratio, chosen, target in [
        (
            "GATv2Conv at 10 or more edges a node",
            "speed",
            [point for point in dense if point["layer"] == "GATv2Conv"],
            8,
        ),
        ("memory at 10 or more edges a node", "memory", dense, 4),
        ("speed anywhere", "speed", points, 1 / 1.05),
        ("memory anywhere", "memory", points, 1 / 1.05),
    ]:
        ranked = sorted(chosen, key=lambda point, ratio=ratio: point[ratio])  # type: ignore[misc]
        for point in [point for point in ranked if point[ratio] < target] or ranked[:1]:
            results.at_least(f"{what}, original / fused ({point['label']})", point[ratio], target)


def _time_reader_layer(
    results: Results, name: str, title: str, forms: dict[str, Form], arguments: list[Tensor], rehearse: bool
) -> dict[str, dict[str, Any]]:
    rows = measure(forms, [argument.to(DEVICE) for argument in arguments], MODES[1], 0 if rehearse else 3)
    return _record(results, rows, layer=name, graph=title)


def test_gat_conv_e(results: Results, graphs: dict[str, Graph], rehearse: bool) -> None:
    layers = pytest.importorskip("bench.reader_layers")
    title, dim = ("25 nodes", 8) if rehearse else ("knowledge", 200)
    graph = graphs[title]
    layer = layers.GATConvE(dim, 4, graph.relations, layers.edge_encoder(dim, 4, graph.relations))
    x, extra = torch.randn(2, graph.nodes, dim)
    arguments = [x, graph.edge_index, graph.edge_type, torch.randint(4, (graph.nodes,)), extra]
    _time_reader_layer(results, "GATConvE", title, original_and_fused(layer), arguments, rehearse)


def test_pygat(results: Results, graphs: dict[str, Graph], rehearse: bool) -> None:
    layers = pytest.importorskip("bench.reader_layers")
    title = "25 nodes" if rehearse else "citations"
    arguments = [
        torch.randn(graphs[title].nodes, 1433),
        graphs[title].adjacency()[0] + torch.eye(graphs[title].nodes),
    ]
    _time_reader_layer(
        results, "pyGAT", title, original_and_fused(layers.GraphAttentionLayer(1433, 8)), arguments, rehearse
    )


def test_hgn(results: Results, source: tuple[str, Tensor], rehearse: bool) -> None:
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
    found = _time_reader_layer(results, "HGN", "HotpotQA", forms, arguments, rehearse)
    for form, target in (("eager", 20), ("factorised", 2)) if DEVICE.type == "cpu" else ():
        results.at_least(f"HGN, {form} / fused", found[form]["ms"] / found["fused"]["ms"], target)
    memory = found["eager"]["peak_mb"] / max(found["fused"]["peak_mb"], _NOISE_MB)
    results.at_least("HGN, peak memory, original / fused", memory, 20)
