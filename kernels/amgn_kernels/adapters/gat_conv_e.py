"""The GATConvE layer of QA-GNN and GreaseLM.

An edge's embedding depends only on its "kind": its relation and the types of its two nodes. So the edge
encoder runs once for each kind, and its BatchNorm weighs the kinds by their counts. The sender asks, the
softmax is per sender, and each message is multiplied by its sender's degree.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn_kernels.adapters.common import (
    Forward,
    NotCovered,
    check_features,
    is_plain_linear,
    is_unhooked,
    own_forward,
)
from amgn_kernels.adapters.message_passing import check_call, check_messages
from amgn_kernels.adapters.probe import agrees, edges_with_a_hub, features, probing, trials
from amgn_kernels.adapters.settings import Family, check_unchanged
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.checks import checked_indices, plain
from amgn_kernels.ops.graph_attention.op import attend
from amgn_kernels.ops.graph_attention.reference import with_self_loops
from amgn_kernels.ops.numbering import occurrences
from amgn_kernels.ops.projection.op import project
from amgn_kernels.runtime.arguments import cast

FAMILY = Family(
    "QA-GNN's and GreaseLM's layer",
    (
        "emb_dim",
        "head_count",
        "dim_per_head",
        "n_ntype",
        "n_etype",
        "node_dim",
        "decomposed_layers",
        "message",
        "aggregate",
        "update",
    ),
    calls=("edge_encoder", "linear_query", "linear_key", "linear_msg", "mlp"),
)

_PARAMETERS = ["x", "edge_index", "edge_type", "node_type", "node_feature_extra", "return_attention_weights"]
_ROW_WISE = (nn.Linear, nn.BatchNorm1d, nn.ReLU, nn.GELU, nn.LayerNorm)


def recognises(layer: nn.Module) -> bool:
    return any(kind.__name__ == "GATConvE" for kind in type(layer).__mro__)


def select(layer: Any) -> Forward:
    parameters = inspect.signature(own_forward(layer)).parameters
    if list(parameters) != _PARAMETERS or "forward" in vars(layer):
        raise NotCovered("its forward() is neither QA-GNN's nor GreaseLM's")
    check_messages(layer)
    # The originals make their one-hot vectors in float32, whose rounding allows only moderately large scores.
    with probing(layer, torch.float32, FAMILY) as twin:
        calls = [_probe(twin, nodes, scale) for nodes, scale in trials(6.0)]
        calls.append((*calls[0], not parameters[_PARAMETERS[-1]].default))
        for forward in (_with_edges, _for_given_edges):
            if all(agrees(twin, forward, *call) for call in calls):
                return forward
    raise NotCovered(f"it computes something other than {FAMILY.title}")


def _probe(layer: Any, nodes: int, scale: float) -> tuple[Any, ...]:
    """A call's arguments."""
    x, extra = features(2, nodes, layer.emb_dim, scale=scale, dtype=torch.float32)
    edge_index = edges_with_a_hub(nodes)
    edge_type = torch.randint(layer.n_etype, edge_index.shape[1:])
    return x, edge_index, edge_type, torch.randint(layer.n_ntype, (nodes,)), extra


def _with_edges(layer: Any, backend: str, /, *args: Any, **kwargs: Any) -> Any:
    """The usual form, which on request returns (out, (edge_index, weights)), self loops included."""
    out, edge_index, weights = _attend(layer, backend, False, *args, **kwargs)
    return out if weights is None else (out, (with_self_loops(edge_index, out.shape[0]), weights))


def _for_given_edges(layer: Any, backend: str, /, *args: Any, **kwargs: Any) -> Any:
    """A form of QA-GNN's that unless told not to returns (out, weights), without those of the self loops."""
    out, edge_index, weights = _attend(layer, backend, True, *args, **kwargs)
    return out if weights is None else (out, weights[: edge_index.shape[1]])


def _weighted_batch_norm(norm: Any, rows: Tensor, counts: Tensor, total: int) -> Tensor:
    """BatchNorm in training, as if each row stood `counts` times in a batch of `total`."""
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    shares = counts[:, None].to(wide.dtype) / total
    mean = (shares * wide).sum(0)
    variance = (shares * (wide - mean).square()).sum(0)
    if norm.training and norm.track_running_stats:
        with torch.no_grad():
            batches = norm.num_batches_tracked.add_(1)
            step = 1 / batches if norm.momentum is None else norm.momentum
            # As in torch's BatchNorm, the version stays: another call may have saved these for its backward
            # pass.
            norm.running_mean.data.add_(step * (mean - norm.running_mean))
            norm.running_var.data.add_(step * (variance * total / (total - 1) - norm.running_var))
    out = (wide - mean) * (variance + norm.eps).rsqrt()
    out = out if norm.weight is None else out * norm.weight
    return cast(out if norm.bias is None else out + norm.bias, rows.dtype)


def _embed_edges(layer: Any, kinds: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A row for each kind with the edges' `kinds`, or a row for each edge with None."""
    types, relations, encoder = layer.n_ntype, layer.n_etype + 1, layer.edge_encoder
    count = relations * types * types
    by_kind = (
        kinds.shape[0] > count
        and type(encoder) is nn.Sequential
        and is_unhooked(encoder)
        and all(type(step) in _ROW_WISE and is_unhooked(step) for step in encoder)
    )
    kind = torch.arange(count, device=kinds.device) if by_kind else kinds
    places = torch.stack(
        [kind // (types * types), relations + kind // types % types, relations + types + kind % types], 1
    )
    rows = places.new_zeros((kind.shape[0], relations + 2 * types), dtype=dtype).scatter_(1, places, 1.0)
    if not by_kind:
        return encoder(rows), None
    for step in encoder:
        if type(step) is nn.BatchNorm1d and (step.training or step.running_mean is None):
            rows = _weighted_batch_norm(step, rows, occurrences(kinds, count), kinds.shape[0])
        else:
            rows = step(rows)
    return rows, kinds


def _attend(
    layer: Any,
    backend: str,
    weights_by_default: bool,
    x: Any,
    edge_index: Any,
    edge_type: Tensor,
    node_type: Tensor,
    node_feature_extra: Tensor,
    return_attention_weights: Any = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    check_features(x, backend)
    check_call(layer, edge_index)
    check_unchanged(layer)
    modules = layer.linear_query, layer.linear_key, layer.linear_msg
    if not all(map(is_plain_linear, modules)):
        raise NotCovered("one of its projections is hooked, or is not a plain linear layer")
    edge_index, nodes, types = plain(edge_index), x.shape[0], layer.n_ntype
    if edge_type.shape != edge_index.shape[1:] or node_type.shape != (nodes,):
        raise NotCovered("edge_type or node_type has the wrong shape")
    if not nodes:
        raise NotCovered("it has no nodes")

    # Unchecked, a bad type could pass for another kind.
    node_type = checked_indices(node_type, types)
    relation = checked_indices(edge_type, layer.n_etype + 1)
    sender, receiver = with_self_loops(edge_index.long(), nodes)
    relation = F.pad(relation, (0, nodes), value=layer.n_etype)
    kinds = (relation * types + node_type.index_select(0, sender)) * types + node_type.index_select(
        0, receiver
    )
    embeddings, row = _embed_edges(layer, kinds, layer.linear_key.weight.dtype)

    states = torch.cat([x, node_feature_extra], 1)
    key_weights, value_weights = (module.weight.split(states.shape[1], 1) for module in modules[1:])
    for_nodes = modules[0].weight, key_weights[0], value_weights[0]
    queries, keys, values = project(states, for_nodes, [module.bias for module in modules])
    edge_keys, edge_values = project(embeddings, (key_weights[1], value_weights[1]), (None, None))
    degrees = occurrences(sender, nodes).index_select(0, sender)[:, None].expand(-1, layer.head_count)
    operands = Operands(queries, keys, values, None, None, edge_keys, edge_values, None, degrees, row)
    options = GraphOptions("dot", layer.head_count, True, "append", scale=layer.dim_per_head**-0.5)
    wanted = weights_by_default if return_attention_weights is None else return_attention_weights
    out, weights = attend(operands, edge_index, options, backend, bool(wanted))
    return layer.mlp(out), edge_index, cast(weights, out.dtype) if wanted else None
