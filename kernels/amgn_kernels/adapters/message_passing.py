"""Checks for layers built on PyG's MessagePassing."""

from typing import Any

import torch
from torch import Tensor

from amgn_kernels.adapters.common import NotCovered, is_unhooked
from amgn_kernels.ops.graph_attention.checks import INDEX_DTYPES
from amgn_kernels.runtime.arguments import cast

GENERATED = ("propagate", "edge_updater")  # PyG writes these for each subclass that does not have its own.

_HOOKS = [
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate", "edge_update", "message_and_aggregate")
    for when in ("pre_", "")
]
_SUM = ("SumAggregation",)
_FOR_FALSE: dict[str, bool] = {}


def _is_generated(layer: Any, method: str) -> bool:
    function = getattr(layer.__dict__[method], "__func__", None)
    known = [getattr(type(layer), f"_{form}_{method}", False) for form in ("orig", "jinja")]
    return any(function is other for other in known)


def check_messages(layer: Any, aggregations: tuple[str, ...] = _SUM) -> None:
    """Decline a layer that does not sum its messages from senders to receivers. That may change later."""
    state = layer.__dict__
    aggregation = state["_modules"].get("aggr_module")
    if aggregation is not None:
        if type(aggregation).__name__ not in aggregations:
            raise NotCovered(f"it aggregates by {type(aggregation).__name__}, which is not covered")
        if not is_unhooked(aggregation):
            raise NotCovered("its aggregation has hooks")
    if state.get("flow", "source_to_target") != "source_to_target":
        raise NotCovered(f"it has flow={state['flow']!r}")
    for method in GENERATED:
        # PyG's own setters put its methods on the layer too.
        if method in state and not _is_generated(layer, method):
            raise NotCovered(f"it has its own {method}()")


def check_call(layer: Any, edge_index: Any, aggregations: tuple[str, ...] = _SUM) -> None:
    """Decline a call whose messages someone wants to see, or whose edges are not a list."""
    state = layer.__dict__
    if state.get("_explain"):
        raise NotCovered("it is being explained")
    check_messages(layer, aggregations)
    for hooks in _HOOKS:
        if state.get(hooks):
            raise NotCovered("it has message-passing hooks")
    check_edges(edge_index)


def check_edges(edge_index: Any) -> None:
    if (
        not isinstance(edge_index, Tensor)
        or edge_index.layout != torch.strided
        or edge_index.dtype not in INDEX_DTYPES
    ):
        raise NotCovered("edge_index is a sparse matrix, or does not hold integers")


def edge_types(edge_type: Any, edge_index: Tensor) -> Tensor:
    """(edges,) int64."""
    if (
        not isinstance(edge_type, Tensor)
        or edge_type.shape != edge_index.shape[1:]
        or edge_type.dtype not in INDEX_DTYPES
    ):
        raise NotCovered("edge_type does not hold an integer for each edge")
    return cast(edge_type, torch.int64)


def edge_features(edge_attr: Any, edge_index: Tensor) -> Tensor:
    """(edges, features), from that or from (edges,)."""
    if not isinstance(edge_attr, Tensor) or edge_attr.ndim not in (1, 2) or not edge_attr.is_floating_point():
        raise NotCovered("edge_attr is not a floating-point vector or matrix")
    if edge_attr.shape[0] != edge_index.shape[1]:
        raise NotCovered("edge_attr does not have a row for each edge")
    return edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr


@torch.compiler.assume_constant_result
def _returns_weights_for_false(name: str) -> bool:
    if name not in _FOR_FALSE:
        from torch_geometric import nn

        with torch.random.fork_rng([]), torch.device("cpu"):
            index = torch.zeros(2, 1, dtype=torch.long)
            layer = nn.RGATConv(1, 1, 1) if name == "RGATConv" else getattr(nn, name)(1, 1)
            types = {"edge_type": index[0]} if name == "RGATConv" else {}
            _FOR_FALSE[name] = isinstance(
                layer(torch.ones(1, 1), index, **types, return_attention_weights=False), tuple
            )
    return _FOR_FALSE[name]


def wants_weights(name: str, flag: Any) -> bool:
    """Whether PyG's class `name` returns weights for this flag. In some releases it does for False."""
    if flag is None or flag is True:
        return flag is True
    if flag is not False:
        raise NotCovered("return_attention_weights is not a bool")
    return _returns_weights_for_false(name)
