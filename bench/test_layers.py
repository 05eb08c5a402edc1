"""Other libraries' layers before and after `fuse`, with backward. Every call converts its edges."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn_kernels import fuse, unpack_edges
from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, Timing, interleave, peak_megabytes
from bench.pair_layers import GATSelfAttention, factorised

_FEATURES, _HEADS, _RELATIONS = 128, 4, 6
_TOLERANCE = 1e-3  # A LeakyReLU that rounding flips moves a gradient by more than float32's precision.

Form = tuple[nn.Module, Callable[[], Tensor]]


def _compare(
    results: Results, benchmark: Any, layer: str, source: str, x: Tensor, forms: dict[str, Form]
) -> tuple[dict[str, Timing], dict[str, float]]:
    """`forms` holds "fused" and "original", each with the module whose parameters it uses."""
    upstream = torch.randn_like(forms["original"][1]())

    def run(module: nn.Module, forward: Callable[[], Tensor]) -> list[Tensor]:
        out = forward()
        grads = torch.autograd.grad(out, [x, *module.parameters()], upstream, allow_unused=True)
        return [out.detach(), *(grad for grad in grads if grad is not None)]

    runs: dict[str, Any] = {name: partial(run, *form) for name, form in forms.items()}
    expected = runs["original"]()
    errors = {
        name: max(
            float((got - want).norm() / want.norm().clamp(min=1))
            for got, want in zip(go(), expected, strict=True)
        )
        for name, go in runs.items()
    }
    assert all(error < _TOLERANCE for error in errors.values()), errors
    timings = interleave(runs, benchmark, budget=6.0)
    peaks = {name: peak_megabytes(go) for name, go in runs.items()}
    for name, timing in timings.items():
        results.add(
            "layers",
            layer=layer,
            source=source,
            form=name,
            **timing._asdict(),
            peak_mb=peaks[name],
            error=errors[name],
        )
    return timings, peaks


def _at_least(results: Results, layer: str, timings: dict[str, Timing], form: str, target: float) -> None:
    if DEVICE.type == "cpu":
        results.at_least(f"{layer}, {form} / fused", timings[form].ms / timings["fused"].ms, target)


def _as_pyg(edges: Tensor, *, typed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Features, edge_index and edge_type, without the padding nodes, which PyG would not have."""
    real = edges.any(2)
    number = real.flatten().cumsum(0).view_as(real) - 1
    linked = unpack_edges(edges, range(_RELATIONS)) if typed else (edges != 0)[:, None]
    graph, kind, receiver, sender = linked.nonzero().unbind(1)
    edge_index = torch.stack([number[graph, sender], number[graph, receiver]])
    return (
        torch.randn(int(real.sum()), _FEATURES, device=DEVICE, requires_grad=True),
        edge_index.to(DEVICE),
        kind.to(DEVICE),
    )


def test_gat(benchmark: Any, results: Results, source: tuple[str, Tensor], rehearse: bool) -> None:
    pyg = pytest.importorskip("torch_geometric.nn")
    x, edge_index, _ = _as_pyg(source[1][: 1 if rehearse else 32], typed=False)
    layer = pyg.GATConv(_FEATURES, _FEATURES // _HEADS, heads=_HEADS).to(DEVICE)
    forms = {"fused": fuse(copy.deepcopy(layer)), "original": layer}
    bound: dict[str, Form] = {
        name: (module, partial(module, x, edge_index)) for name, module in forms.items()
    }
    timings, _ = _compare(results, benchmark, "GATConv", source[0], x, bound)
    _at_least(results, "GATConv", timings, "original", 1.5)


def _factorised_rgat(layer: Any, x: Tensor, edge_index: Tensor, kind: Tensor) -> Tensor:
    """RGATConv with each node projected once a relation, not once an edge."""
    from torch_geometric.utils import scatter, softmax

    sender, receiver = edge_index
    values = (x @ layer.weight.transpose(0, 1).flatten(1)).view(-1, _FEATURES)
    own, other = receiver * _RELATIONS + kind, sender * _RELATIONS + kind
    scores = (values @ layer.q).index_select(0, own) + (values @ layer.k).index_select(0, other)
    alpha = softmax(F.leaky_relu(scores, layer.negative_slope), receiver, num_nodes=len(x))
    messages = values.index_select(0, other).view(len(other), _HEADS, -1) * alpha[..., None]
    return scatter(messages, receiver, dim_size=len(x)).flatten(1) + layer.bias


def test_rgat(benchmark: Any, results: Results, source: tuple[str, Tensor], rehearse: bool) -> None:
    pyg = pytest.importorskip("torch_geometric.nn")
    x, *edges = _as_pyg(source[1][: 1 if rehearse else 32], typed=True)
    layer = pyg.RGATConv(_FEATURES, _FEATURES // _HEADS, _RELATIONS, heads=_HEADS).to(DEVICE)
    fused = fuse(copy.deepcopy(layer))
    forms: dict[str, Form] = {
        "fused": (fused, partial(fused, x, *edges)),
        "original": (layer, partial(layer, x, *edges)),
        "factorised": (layer, partial(_factorised_rgat, layer, x, *edges)),
    }
    timings, _ = _compare(results, benchmark, "RGATConv", source[0], x, forms)
    _at_least(results, "RGATConv", timings, "original", 10)


def test_hgn(benchmark: Any, results: Results, source: tuple[str, Tensor], rehearse: bool) -> None:
    graphs, nodes, dim, types = (1, 105, 8, 8) if rehearse else (8, 105, 300, 8)
    linked = F.pad(source[1][:graphs], (0, nodes, 0, nodes))[:, :nodes, :nodes] != 0
    # HGN gives each node a self loop, of the last type.
    adj = torch.where(
        torch.eye(nodes, dtype=torch.bool), types, linked * torch.randint(1, types, linked.shape)
    )
    x = torch.randn(len(adj), nodes, dim, device=DEVICE, requires_grad=True)
    inputs = x, adj.float().to(DEVICE), torch.ones_like(x[..., :1]), torch.randn_like(x[:, 0])
    layer = GATSelfAttention(dim, dim, dim, types).to(DEVICE)
    fused = fuse(copy.deepcopy(layer))
    forms: dict[str, Form] = {
        "fused": (fused, partial(fused, *inputs)),
        "original": (layer, partial(layer, *inputs)),
        "factorised": (layer, partial(factorised, layer, *inputs, fold=False)),
        "factorised and folded": (layer, partial(factorised, layer, *inputs, fold=True)),
    }
    timings, peaks = _compare(results, benchmark, "HGN", source[0], x, forms)
    _at_least(results, "HGN", timings, "original", 20)
    _at_least(results, "HGN", timings, "factorised", 2)
    results.at_least("HGN, peak memory, original / fused", peaks["original"] / max(peaks["fused"], 1e-3), 20)
