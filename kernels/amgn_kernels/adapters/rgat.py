"""PyG's RGATConv, on the pairs of a node and a relation."""

from typing import Any

import torch
from torch import Tensor

from amgn_kernels.adapters.common import (
    NotCovered,
    add_to,
    check_features,
    is_plain_linear,
    linear,
    parameter,
)
from amgn_kernels.adapters.message_passing import check_call, edge_features, edge_types, wants_weights
from amgn_kernels.adapters.pairs import number_pairs, skips_unused
from amgn_kernels.ops.dropout import new_seed
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.checks import checked_indices, plain
from amgn_kernels.ops.graph_attention.op import attend
from amgn_kernels.ops.numbering import MARKED_RANGE
from amgn_kernels.runtime.arguments import cast


def _relation_weights(layer: Any) -> Tensor:
    """The (R, in, width) matrices, from whichever decomposition the layer keeps."""
    if layer.num_bases is not None:
        return (layer.att @ layer.basis.flatten(1)).view(-1, *layer.basis.shape[1:])
    if layer.num_blocks is not None:
        diagonal = torch.diag_embed(layer.weight.permute(0, 2, 3, 1), dim1=1, dim2=3)
        return diagonal.reshape(layer.num_relations, layer.in_channels, -1)
    return parameter(layer, "weight")


def _all_pairs(x: Tensor, weight: Tensor, ends: Tensor, relation: Tensor) -> tuple[Tensor, Tensor, None]:
    """Every pair's projection, and the pairs at `ends`, which has a column for each edge."""
    relations, _, width = weight.shape
    joined = weight.transpose(0, 1).flatten(1).T  # This copy moves whole rows.
    return linear(x, joined).view(-1, width), relation.add(ends, alpha=relations), None


def _used_pairs(x: Tensor, weight: Tensor, ends: Tensor, relation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for only the pairs that edges touch, and the node of each.

    At this layer's widths, a product for each relation is faster than the padded chunks of `UsedPairs`.
    """
    _, pairs, used, starts = number_pairs(ends, relation, x.shape[0], weight.shape[0])
    node = used.remainder_(x.shape[0])
    parts = x.index_select(0, node).split(starts.diff().tolist())
    return (
        torch.cat([part @ matrix for part, matrix in zip(parts, weight.unbind(), strict=True)]),
        pairs,
        node,
    )


def _edge_scores(layer: Any, features: Tensor) -> Tensor:
    if is_plain_linear(layer.lin_edge) and layer.lin_edge.bias is None:
        return features @ (layer.lin_edge.weight.T @ layer.e)
    return layer.lin_edge(features) @ layer.e


def rgat(
    layer: Any,
    backend: str,
    x: Any,
    edge_index: Any,
    edge_type: Any = None,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Any:
    check_call(layer, edge_index)
    check_features(x, backend)
    listed = wants_weights("RGATConv", return_attention_weights)
    nodes, edges, relations = x.shape[0], edge_index.shape[1], layer.num_relations
    edge_type = edge_types(edge_type, edge_index)
    if size is not None and (size[0] != nodes or size[1] != nodes):
        raise NotCovered("size does not give the features' sizes")
    if edge_attr is not None and layer.lin_edge is None:
        raise NotCovered("edge_attr was passed, but the layer has no edge_dim")
    features = None if edge_attr is None else edge_features(edge_attr, edge_index)

    ends, relation = plain(edge_index).long(), checked_indices(edge_type, relations)
    weight, per_node = _relation_weights(layer), layer.attention_mechanism == "across-relation"
    q, k = parameter(layer, "q"), parameter(layer, "k")
    heads, slope = q.shape[1], float(layer.negative_slope)
    # With a softmax per node, a receiver's pair gives only a score, and needs no values.
    tabled = per_node and nodes * relations * heads <= MARKED_RANGE * edges
    skips = edges > 0 and skips_unused(x, weight, nodes, edges, 1 if tabled else 2)
    tabled = tabled and skips
    values, pairs, node = (_used_pairs if skips else _all_pairs)(
        x, weight, ends[:1] if tabled else ends, relation
    )
    if tabled:
        queries, receiving, _ = _all_pairs(x, weight @ q, ends[1], relation)
    else:
        queries, receiving = values @ q, pairs[1]
    keys, sending = values @ k, pairs[0]
    bias = None if features is None else _edge_scores(layer, features)

    if layer.attention_mode == "multiplicative-self-attention":
        products = keys.index_select(0, sending) * queries.index_select(0, receiving)
        bias, slope = products if bias is None else products * bias, 1.0
        queries = keys = torch.zeros_like(keys)
        values = values.view(-1, layer.heads, 1, layer.out_channels).expand(-1, -1, layer.dim, -1).flatten(1)
    elif per_node:
        bias = add_to(queries.index_select(0, receiving), bias)
    if per_node:
        queries, pairs = keys.new_zeros(nodes, heads), torch.stack([sending, ends[1]])

    dropout = float(layer.dropout) if layer.training else 0.0
    operands = Operands(queries, keys, values, None, bias, seed=new_seed(dropout, x.device))
    out, weights = attend(
        operands, pairs, GraphOptions("additive", heads, slope=slope, dropout=dropout), backend, listed
    )
    if not per_node:
        width = out.shape[1]
        out = (
            out.view(nodes, relations, width).sum(1)
            if node is None
            else out.new_zeros(nodes, width).index_add(0, node, out)
        )
    out = out if layer.concat else out.view(nodes, layer.heads, layer.dim * layer.out_channels).mean(1)
    out = add_to(out, parameter(layer, "bias"))
    return (out, (edge_index, cast(weights, values.dtype))) if listed else out
