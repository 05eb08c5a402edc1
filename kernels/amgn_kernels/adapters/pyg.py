"""PyG's layers. PyG is imported only once a model has been seen to use it."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from amgn_kernels.adapters import hetero, rgcn
from amgn_kernels.adapters.common import (
    Forward,
    NotCovered,
    add_to,
    check_features,
    check_not_overridden,
    core_class,
    is_plain_linear,
    linear,
    methods_of,
    parameter,
    project,
)
from amgn_kernels.adapters.dense import dense_gat
from amgn_kernels.adapters.message_passing import (
    GENERATED,
    check_call,
    check_messages,
    edge_features,
    wants_weights,
)
from amgn_kernels.adapters.rgat import rgat
from amgn_kernels.ops.dropout import new_seed
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.checks import plain
from amgn_kernels.ops.graph_attention.op import attend
from amgn_kernels.ops.graph_attention.reference import drop_weights
from amgn_kernels.runtime.arguments import cast

_METHODS = ("forward", "message", "edge_update", "aggregate", "update", "message_and_aggregate")


def _base(layer: nn.Module) -> Any:
    for kind in type(layer).__mro__:
        if kind.__name__ in _FORWARDS and kind.__module__.startswith("torch_geometric."):
            return kind
    return None


def recognises(layer: nn.Module) -> bool:
    return _base(layer) is not None


def select(layer: Any) -> Forward:
    base = _base(layer)
    _check_layer(layer, type(layer), core_class(type(layer)), base.__name__)
    inherited = methods_of(*(kind for kind in base.__mro__ if kind.__module__.startswith("torch_geometric.")))
    check_not_overridden(layer, base, inherited - {"reset_parameters", "explain_message"})
    if base.__name__ == "DenseGATConv":
        return forward
    for method in GENERATED:
        original = getattr(type(layer), f"_orig_{method}", getattr(type(layer), method))
        # A subclass of a subclass inherits what PyG generated for that one.
        if not (
            original.__module__.startswith("torch_geometric.") or original.__module__.endswith(f"_{method}")
        ):
            raise NotCovered(f"it has its own {method}()")
    check_messages(layer, *[rgcn.AGGREGATIONS] * base.__name__.endswith("RGCNConv"))
    return forward


def _check_layer(layer: Any, kind: type, core: type, name: str) -> None:
    """What may also change after the swap: methods on the layer or on its class, and settings."""
    state = layer.__dict__
    for method in _METHODS[:1] if name == "DenseGATConv" else _METHODS:
        function = getattr(core if method == "forward" else kind, method)
        is_pygs = (
            type(function) is FunctionType and function.__globals__["__name__"][:16] == "torch_geometric."
        )
        if method in state or not is_pygs:
            raise NotCovered(f"it has its own {method}()")
    if state.get("mod") is not None:
        raise NotCovered(f"it has mod={layer.mod!r}")
    # Only in GATConv and GATv2Conv are the weights made before the features are cut up.
    if state.get("node_dim", 0) != 0 or (state.get("_decomposed_layers", 1) != 1 and name[:3] != "GAT"):
        raise NotCovered("it has another node_dim, or decomposed layers")


def forward(layer: Any, backend: str, /, *args: Any, **kwargs: Any) -> Any:
    """Pickles of fused models name this function."""
    name = _base(layer).__name__
    _check_layer(layer, layer.unfused_class, layer.fused_core, name)
    return _FORWARDS[name](layer, backend, *args, **kwargs)


def _pair(backend: str, x: Any, *, optional: bool = False) -> tuple[Tensor, Any]:
    """The features of the senders and of the receivers."""
    if isinstance(x, Tensor):
        check_features(x, backend)
        return x, x
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise NotCovered("x is not a tensor or a pair")
    check_features(x[0], backend)
    if x[1] is not None or not optional:
        check_features(x[1], backend)
    return x[0], x[1]


def _project_ends(source: Tensor, target: Tensor | None, *uses: tuple[Any, bool]) -> Sequence[Any]:
    """Each (module, whether it reads the receivers) applied, in the order in which PyG starts lazy ones."""
    if source is target:
        return project(source, *[module for module, _ in uses])
    inputs = [(module, target if reads_target else source) for module, reads_target in uses]
    return [None if x is None or module is None else project(x, module)[0] for module, x in inputs]


def _with_loops(
    layer: Any, edge_index: Tensor, features: Tensor | None, loops: int, listed: bool
) -> tuple[Tensor, Tensor | None, str]:
    """The edges, their features and the op's `self_loops`. Loops are `listed` only to be returned."""
    if not layer.add_self_loops:
        return edge_index, features, "keep"
    if not listed and features is None:
        return edge_index, None, "replace"
    from torch_geometric.utils import add_self_loops, remove_self_loops, scatter

    if listed:
        edge_index, features = add_self_loops(
            *remove_self_loops(edge_index, features), layer.fill_value, loops
        )
        return edge_index, features, "keep"
    assert features is not None
    if isinstance(layer.fill_value, str):
        sender, receiver = plain(edge_index).long()
        # The given loops go to one more row, which is dropped.
        filled = scatter(
            features, receiver.masked_fill(sender == receiver, loops), 0, loops + 1, layer.fill_value
        )[:loops]
    else:
        filled = add_self_loops(plain(edge_index)[:, :0], features[:0], layer.fill_value, loops)[1]
    return edge_index, torch.cat([features, filled]), "replace"


def _edge_term(lin_edge: Any, features: Tensor | None, width: int) -> tuple[Tensor | None, Tensor | None]:
    """The op's `edge_key` and `edge_attr`. Few features are projected inside the kernel."""
    if features is None:
        return None, None
    if is_plain_linear(lin_edge) and lin_edge.bias is None and features.shape[1] <= max(32, width // 4):
        return lin_edge.weight.T.contiguous(), features  # Or each pass would copy it.
    return project(features, lin_edge)[0], None


def _join_heads(layer: Any, out: Tensor) -> Tensor:
    return out if layer.concat else out.view(-1, layer.heads, layer.out_channels).mean(1)


def _finish(
    layer: Any,
    backend: str,
    operands: Operands,
    edge_index: Tensor,
    options: GraphOptions,
    residual: Tensor | None,
    listed: bool,
) -> Any:
    """The end of GATConv and GATv2Conv, whose weights are returned after dropout."""
    out, weights = attend(operands, edge_index, options, backend, listed)
    dtype = parameter(layer, "att" if options.score == "gatv2" else "att_src").dtype
    out = out if out.dtype == dtype else cast(out, torch.promote_types(out.dtype, dtype))
    out = add_to(add_to(_join_heads(layer, out), residual), parameter(layer, "bias"))
    if not listed:
        return out
    return out, (edge_index, cast(drop_weights(weights, operands.seed, options.dropout), out.dtype))


def _gat(
    layer: Any,
    backend: str,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Any:
    check_call(layer, edge_index)
    source, target = _pair(backend, x, optional=True)
    senders, heads = source.shape[0], layer.heads
    receivers = target.shape[0] if target is not None else senders if size is None else size[1]
    if size is not None and (size[0] != senders or size[1] != receivers or receivers is None):
        raise NotCovered("size does not give the features' sizes")
    listed = wants_weights("GATConv", return_attention_weights)
    features = None if edge_attr is None or layer.lin_edge is None else edge_features(edge_attr, edge_index)

    shared = layer.lin
    for_source, for_target = (
        (layer.lin_src, layer.lin_dst) if shared is None else (shared, None if x is source else shared)
    )
    residual, values, queries = _project_ends(
        source, target, (layer.res, True), (for_source, False), (for_target, True)
    )
    if target is None:
        keys = (values.view(senders, heads, layer.out_channels) * layer.att_src).sum(2)
        queries, weight = keys.new_zeros(receivers, heads), None
    else:
        queries = values if queries is None else queries
        keys, weight = values, torch.cat([parameter(layer, "att_dst"), parameter(layer, "att_src")])

    edge_index, features, self_loops = _with_loops(
        layer, edge_index, features, min(senders, receivers), listed
    )
    bias = None
    if features is not None and not features.shape[0]:  # With no edge, PyG leaves their weights unused.
        features = None
    if features is not None and is_plain_linear(layer.lin_edge) and layer.lin_edge.bias is None:
        # The score vector passes through the projection, so each edge is projected to one number a head.
        folded = layer.att_edge.transpose(0, 1) @ layer.lin_edge.weight.view(heads, layer.out_channels, -1)
        bias = linear(features, folded[:, 0])
    elif features is not None:
        bias = (layer.lin_edge(features).view(-1, heads, layer.out_channels) * layer.att_edge).sum(2)
    dropout = float(layer.dropout) if layer.training else 0.0
    operands = Operands(queries, keys, values, weight, bias, seed=new_seed(dropout, source.device))
    options = GraphOptions("additive", heads, False, self_loops, float(layer.negative_slope), 1.0, dropout)
    return _finish(layer, backend, operands, edge_index, options, residual, listed)


def _gatv2(
    layer: Any,
    backend: str,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    return_attention_weights: Any = None,
) -> Any:
    check_call(layer, edge_index)
    source, target = _pair(backend, x)
    listed = wants_weights("GATv2Conv", return_attention_weights)
    if edge_attr is not None and layer.lin_edge is None:
        raise NotCovered("edge_attr was passed, but the layer has no edge_dim")
    features = None if edge_attr is None else edge_features(edge_attr, edge_index)

    for_target = None if layer.share_weights and x is source else layer.lin_r
    residual, keys, queries = _project_ends(
        source, target, (layer.res, True), (layer.lin_l, False), (for_target, True)
    )
    queries = keys if queries is None else queries
    loops = min(source.shape[0], target.shape[0])
    edge_index, features, self_loops = _with_loops(layer, edge_index, features, loops, listed)
    term, features = _edge_term(layer.lin_edge, features, keys.shape[1])
    dropout = float(layer.dropout) if layer.training else 0.0
    operands = Operands(
        queries,
        keys,
        keys,
        parameter(layer, "att"),
        None,
        term,
        None,
        features,
        seed=new_seed(dropout, source.device),
    )
    options = GraphOptions("gatv2", layer.heads, False, self_loops, float(layer.negative_slope), 1.0, dropout)
    return _finish(layer, backend, operands, edge_index, options, residual, listed)


def _transformer(
    layer: Any,
    backend: str,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    return_attention_weights: Any = None,
) -> Any:
    check_call(layer, edge_index)
    source, target = _pair(backend, x)
    listed = wants_weights("TransformerConv", return_attention_weights)
    if (edge_attr is None) != (layer.lin_edge is None):
        raise NotCovered("it got edge_attr without having an edge_dim, or the reverse")
    features = None if edge_attr is None else edge_features(edge_attr, edge_index)

    skip = layer.lin_skip if layer.root_weight and is_plain_linear(layer.lin_skip) else None
    uses = (layer.lin_query, True), (layer.lin_key, False), (layer.lin_value, False), (skip, True)
    queries, keys, values, root = _project_ends(source, target, *uses)
    term, features = _edge_term(layer.lin_edge, features, keys.shape[1])
    dropout = float(layer.dropout) if layer.training else 0.0
    operands = Operands(
        queries, keys, values, None, None, term, term, features, seed=new_seed(dropout, source.device)
    )
    options = GraphOptions("dot", layer.heads, False, "keep", 0.0, layer.out_channels**-0.5, dropout)
    out, weights = attend(operands, edge_index, options, backend, listed)
    out = _join_heads(layer, out)
    if layer.root_weight:
        root = layer.lin_skip(target) if root is None else root
        if layer.lin_beta is None:
            out = add_to(out, root)
        else:
            out = torch.lerp(out, root, layer.lin_beta(torch.cat([out, root, out - root], 1)).sigmoid())
    return (out, (edge_index, cast(weights, out.dtype))) if listed else out


_FORWARDS: dict[str, Forward] = {
    "GATConv": _gat,
    "GATv2Conv": _gatv2,
    "TransformerConv": _transformer,
    "RGATConv": rgat,
    "DenseGATConv": dense_gat,
    "RGCNConv": rgcn.rgcn,
    "FastRGCNConv": rgcn.fast_rgcn,
    "HGTConv": hetero.hgt,
    "HANConv": hetero.han,
}
