"""The layers of knowledge graphs and heterogeneous graphs, and whole models of them, forward with backward.

`--sweep` adds the compiled baselines, and on a CPU the two largest graphs.
"""

import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn_kernels import fuse, fusion_report
from amgn_kernels.bench.layer_cases import TOLERANCE, WIDTHS, measure, relative_error
from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, interleave, peak_megabytes
from bench.kernels.layer_tables import MODES, Comparison, comparisons

pytest.importorskip("torch_geometric")

from torch_geometric.nn.models import GAT

from bench.kernels import relational_cases as cases
from bench.kernels.relational_cases import Case, Size
from bench.kernels.relational_layers import HGT, BellmanFord

_SUITE, _SECONDS = "relational", 0.5
_REHEARSED = Size(20, 30, 3)


@pytest.fixture
def sizes(sweep: bool, rehearse: bool) -> list[Size]:
    return [_REHEARSED] if rehearse else cases.SIZES if sweep or DEVICE.type == "cuda" else cases.SIZES[2:]


@pytest.fixture
def shapes(sweep: bool, rehearse: bool) -> list[tuple[Size, int]]:
    return (
        [(_REHEARSED, 2)]
        if rehearse
        else list(cases.ULTRA_SHAPES.items())[not sweep and DEVICE.type == "cpu" :]
    )


def _point(group: str, layer: str, shape: str, size: Size) -> dict[str, Any]:
    return {
        "group": group,
        "layer": layer,
        "shape": shape,
        "graph": size.title,
        "nodes": size.nodes,
        "edges": size.edges,
    }


def _time(results: Results, case: Case, point: dict[str, Any], rehearse: bool) -> Comparison:
    forms, arguments = case
    for row in measure(
        forms, [tensor.to(DEVICE) for tensor in arguments], MODES[1], 0 if rehearse else _SECONDS
    ):
        results.add(_SUITE, **point, **row)
    return comparisons(results.suites[_SUITE])[-1]


def test_pyg(results: Results, sizes: list[Size], sweep: bool, rehearse: bool) -> None:
    speeds = []
    # Past its limit on recompilations, the compiled form would quietly be the eager one.
    with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
        for name in ("HGTConv", "HANConv", "RGCNConv", "FastRGCNConv"):
            for width in WIDTHS:
                torch.compiler.reset()
                for size in sizes:
                    if case := cases.pyg_case(name, width, size, sweep):
                        speeds.append(_time(results, case, _point("pyg", name, width, size), rehearse).speed)
    results.at_least("HGT, HAN and RGCN layers, geometric mean", statistics.geometric_mean(speeds), 4)
    results.at_least("HGT, HAN and RGCN layers, worst", min(speeds), 0.95)


def test_amgn_conv(results: Results, sizes: list[Size], rehearse: bool) -> None:
    speeds = [
        _time(
            results,
            cases.amgn_case(WIDTHS[width][0], size),
            _point("amgn", "AMGNConv", width, size),
            rehearse,
        ).speed
        for width in WIDTHS
        for size in sizes
    ]
    results.at_least("AMGNConv against PyG, geometric mean", statistics.geometric_mean(speeds), 3)


def test_graph_aggregate(
    results: Results, shapes: list[tuple[Size, int]], sweep: bool, rehearse: bool
) -> None:
    for size, items in shapes:
        point = _point("op", "graph_aggregate", f"batch {items}, 64 wide", size)
        found = _time(results, cases.aggregate_case(size, items, sweep), point, rehearse)
        results.at_least(
            f"graph_aggregate on {size.title}, eager / ours", found.ms["eager"] / found.ms["fused"], 10
        )
        results.at_least(f"graph_aggregate on {size.title}, peak memory, eager / ours", found.memory, 10)


def _time_steps(
    results: Results,
    model: nn.Module,
    loss: Callable[[nn.Module], Tensor],
    point: dict[str, Any],
    target: float,
) -> None:
    """Whole steps under Adam, once the loss and all gradients agree without dropout."""
    models = {"fused": fuse(copy.deepcopy(model.to(DEVICE))), "eager": model}

    def gradients(own: nn.Module) -> list[Tensor]:
        value = loss(own.eval())
        return [value.detach(), *torch.autograd.grad(value, list(own.parameters()), materialize_grads=True)]

    error = relative_error(*map(gradients, models.values()))
    assert error < TOLERANCE and not any(layer.reasons for layer in fusion_report(models["fused"]))

    for own in models.values():
        own.train()

    def step(own: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        loss(own).backward()
        optimizer.step()

    runs = {
        name: partial(step, own, torch.optim.Adam(own.parameters(), 1e-4, fused=True))
        for name, own in models.items()
    }
    timings = interleave(runs, budget=0 if point["edges"] == _REHEARSED.edges else 4 * _SECONDS)
    for name, run in runs.items():
        measured = {"peak_mb": peak_megabytes(run), "error": error * (name == "fused"), "declined": ""}
        results.add(_SUITE, **point, mode=MODES[1], form=name, **timings[name]._asdict(), **measured)
    results.at_least(
        f"A step of {point['layer']} on {point['graph']}", timings["eager"].ms / timings["fused"].ms, target
    )


def test_a_step_of_a_model_like_ultras(results: Results, shapes: list[tuple[Size, int]]) -> None:
    for size, items in shapes:
        limits = (size.nodes, items), (size.relations, items), (size.nodes, items, 33)
        edge_index, edge_type, *batch = (
            tensor.to(DEVICE)
            for tensor in (*size.graph()[1:3], *(torch.randint(most, shape) for most, *shape in limits))
        )

        # ULTRA removes the asked edges, so each step has a new graph.
        def loss(
            model: nn.Module,
            graph: Any = (edge_index, edge_type),
            nodes: int = size.nodes,
            batch: Any = batch,
        ) -> Tensor:
            return -model(*map(torch.clone, graph), nodes, *batch).log_softmax(1)[:, 0].mean()

        point = _point("step", "a model like ULTRA's", f"six layers, batch {items}", size)
        _time_steps(results, BellmanFord(size.relations), loss, point, 4)


def test_a_step_of_hgt(results: Results, sizes: list[Size]) -> None:
    for size in sizes[:3]:
        counts, edge_index = size.typed()
        graph = cases.as_dicts(torch.randn(size.nodes, 64, device=DEVICE), edge_index.to(DEVICE), counts)
        labels = torch.randint(4, (size.nodes,), device=DEVICE)

        def loss(model: nn.Module, graph: Any = graph, labels: Tensor = labels) -> Tensor:
            return F.cross_entropy(model(*graph), labels)

        model = HGT((list(cases.NODE_TYPES), cases.EDGE_TYPES))
        _time_steps(results, model, loss, _point("step", "HGT", "two layers", size), 3)


@pytest.mark.parametrize(
    ("shape", "size", "widths", "heads"),
    [
        ("two layers, as on Cora", Size(2_708, 10_556, 1), (1433, 64, 2, 7), 8),
        ("four layers, 1,024 wide", Size(200, 600, 1), (1024, 1024, 4, 1024), 4),
    ],
)
def test_a_step_of_a_plain_gat(
    results: Results, rehearse: bool, shape: str, size: Size, widths: tuple[int, ...], heads: int
) -> None:
    """Linear layers and dropout are most of these, so they show the least that `fuse` does."""
    size, widths = (_REHEARSED, (8, 8, 2, 8)) if rehearse else (size, widths)
    x, edge_index = torch.randn(size.nodes, widths[0], device=DEVICE), size.graph().edge_index.to(DEVICE)
    labels = torch.randint(widths[3], (size.nodes,), device=DEVICE)

    def loss(model: nn.Module) -> Tensor:
        return F.cross_entropy(model(F.dropout(x, 0.6, model.training), edge_index), labels)

    _time_steps(
        results, GAT(*widths, heads=heads, dropout=0.6), loss, _point("step", "GAT", shape, size), 0.95
    )
