"""Timing one layer, original and fused, on one graph."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amgn_kernels.adapters import fuse, fusion_report
from amgn_kernels.bench.layer_graphs import Graph
from amgn_kernels.bench.timing import (
    DEVICE,
    free_bytes,
    graphed,
    interleave,
    peak_megabytes,
    quick_collections,
)

WIDTHS = {"narrow": (16, 1, 16), "wide": (128, 4, 32)}  # Input features, heads, and channels of a head.

TOLERANCE, _DRAWS = 2e-3, 3
_MOST_BYTES = 5e9  # An original that would need more than this is not run.


class Form(NamedTuple):
    module: nn.Module  # Whose parameters it uses.
    call: Callable[..., Tensor]


def original_and_fused(layer: nn.Module) -> dict[str, Form]:
    layer = layer.to(DEVICE)
    fused = fuse(copy.deepcopy(layer))
    return {"fused": Form(fused, fused), "eager": Form(layer, layer)}


def pyg_layer(name: str, inputs: int, heads: int, channels: int, relations: int, **options: Any) -> nn.Module:
    from torch_geometric import nn as pyg

    return getattr(pyg, name)(inputs, channels, *[relations] * (name == "RGATConv"), heads=heads, **options)


def fits(needed: float) -> bool:
    """Whether an original that needs this many bytes is run."""
    return needed <= min(_MOST_BYTES, free_bytes())


def pyg_arguments(layer: Any, graph: Graph) -> list[Any] | None:
    """The layer's arguments, or None if its original would not fit in memory."""
    name, largest = type(layer).__name__, int(graph.sizes.max())
    if name == "DenseGATConv":  # About five (B, N, N, heads) tensors are alive at once, beside the adjacency.
        needed = 4 * len(graph.sizes) * largest**2 * (5 * layer.heads + 3)
    else:  # RGATConv copies a matrix for each edge, and makes two gradients of that size.
        needed = (
            4
            * graph.edges
            * layer.heads
            * layer.out_channels
            * (4 * layer.in_channels if name == "RGATConv" else 8)
        )
    if not fits(needed):
        return None
    if name == "DenseGATConv":
        arguments = [torch.randn(len(graph.sizes), largest, layer.in_channels), graph.adjacency()]
    else:
        arguments = [
            torch.randn(graph.nodes, layer.in_channels),
            graph.edge_index,
            *[graph.edge_type] * (name == "RGATConv"),
        ]
        arguments += [torch.randn(graph.edges, layer.edge_dim)] if layer.edge_dim else []
    return [argument.to(DEVICE) for argument in arguments]


@quick_collections()
def measure(
    forms: dict[str, Form],
    arguments: list[Any],
    mode: str,
    budget: float,
    in_float64: bool = False,
    *,
    as_graph: bool = False,
) -> list[dict[str, Any]]:
    """A row for each form, checked against "eager". `arguments` start with features and edges.

    With `in_float64`, the check runs "eager" in that dtype, for a layer whose own float32 sums are too rough.
    With `as_graph`, a GPU also times "fused+graph". PyG's GAT layers cannot be captured.
    """
    x, edges, *rest = arguments
    x = x.detach().requires_grad_(mode != "forward")
    with torch.no_grad():
        upstream = torch.randn_like(forms["fused"].call(x, edges, *rest))

    def run(form: Form, edges: Tensor) -> list[Tensor]:
        with torch.set_grad_enabled(x.requires_grad):
            out = form.call(x, edges, *rest)
        if not x.requires_grad:
            return [out]
        grads = torch.autograd.grad(out, [x, *form.module.parameters()], upstream, allow_unused=True)
        return [out.detach(), *(grad for grad in grads if grad is not None)]

    def new_edges() -> Tensor:
        """A tensor that no call has seen, so that none finds it sorted. An adjacency is never kept."""
        return edges if edges.is_floating_point() else edges.clone()

    def exact() -> list[Tensor]:
        wide = copy.deepcopy(forms["eager"].module).double()
        return run(
            Form(wide, lambda *given: wide(*(t.double() if t.is_floating_point() else t for t in given))),
            edges,
        )

    # Rounding now and then flips one LeakyReLU, which moves a whole gradient. A real error fails every draw.
    for _ in range(_DRAWS):
        expected = exact() if in_float64 else run(forms["eager"], edges)
        errors = {
            name: relative_error(run(form, edges), expected)
            for name, form in forms.items()
            if name != "eager"
        }
        del expected
        if agrees := all(error < TOLERANCE for error in errors.values()):
            break
        x.detach().normal_()
    assert agrees, errors
    runs: dict[str, Any] = {
        name: partial(lambda form: run(form, new_edges()), form) for name, form in forms.items()
    }
    if as_graph and DEVICE.type == "cuda":
        runs["fused+graph"] = graphed(runs["fused"])
    timings = interleave(runs, budget=budget)
    peaks = {name: peak_megabytes(partial(run, form, new_edges())) for name, form in forms.items()}
    reasons = [reason for layer in fusion_report(forms["fused"].module) for reason in layer.reasons]
    return [
        {
            "mode": mode,
            "form": name,
            **timings[name]._asdict(),
            "peak_mb": peaks.get(name),
            "error": errors.get(name.removesuffix("+graph"), 0.0),
            "declined": "; ".join(reasons) if name == "fused" else "",
        }
        for name in runs
    ]


def relative_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """The worst relative error. A gradient that cancels to nothing is held against the others' size."""
    floor = 1e-3 * max(want.norm() for want in expected)
    return max(
        float((got - want).norm() / want.norm().clamp(min=floor))
        for got, want in zip(found, expected, strict=True)
    )
