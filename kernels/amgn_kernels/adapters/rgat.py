"""PyG's RGATConv, with each "pair" of a node and a relation projected once, and not once per edge."""

from typing import Any

import torch
from torch import Tensor

from amgn_kernels.adapters.common import NotCovered, check_features, is_plain_linear, linear
from amgn_kernels.adapters.message_passing import check_call, edge_features, plain, wants_weights
from amgn_kernels.graph_arguments import GraphOptions, Operands
from amgn_kernels.ops.arguments import cast
from amgn_kernels.ops.graph_attention import attend, new_seed

_FEW_VALUES = 1 << 19  # Projecting this many unused numbers costs less than finding the used ones.


def _relation_weights(layer: Any) -> Tensor:
    """The (R, in, width) matrices, from whichever decomposition the layer keeps."""
    if layer.num_bases is not None:
        return (layer.att @ layer.basis.flatten(1)).view(-1, *layer.basis.shape[1:])
    if layer.num_blocks is not None:
        diagonal = torch.diag_embed(layer.weight.permute(0, 2, 3, 1), dim1=1, dim2=3)
        return diagonal.reshape(layer.num_relations, layer.in_channels, -1)
    return layer.weight


def _all_pairs(x: Tensor, weight: Tensor, ends: Tensor, relation: Tensor) -> tuple[Tensor, Tensor, None]:
    """Every pair's projection, and the (2, E) pairs at the edges' ends."""
    relations, _, width = weight.shape
    return linear(x, weight.mT.flatten(0, 1)).view(-1, width), ends * relations + relation, None


def _used_pairs(x: Tensor, weight: Tensor, ends: Tensor, relation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for only the pairs that edges touch, and the node of each."""
    nodes = x.shape[0]
    ends = (
        torch.arange(nodes, device=x.device).index_select(0, ends.flatten()).view_as(ends)
    )  # Checks their range.
    used, pairs = (relation * nodes + ends).unique(return_inverse=True)
    node, counts = used % nodes, torch.bincount(used // nodes, minlength=len(weight)).tolist()
    parts = zip(x.index_select(0, node).split(counts), weight.unbind(), strict=True)
    return torch.cat([rows @ matrix for rows, matrix in parts]), pairs, node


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
    if not isinstance(edge_type, Tensor) or edge_type.shape != (edges,) or edge_type.is_floating_point():
        raise NotCovered("edge_type does not hold an integer for each edge")
    if size is not None and (size[0] != nodes or size[1] != nodes):
        raise NotCovered("size does not give the features' sizes")
    if edge_attr is not None and layer.lin_edge is None:
        raise NotCovered("edge_attr was passed, but the layer has no edge_dim")
    features = None if edge_attr is None else edge_features(edge_attr, edge_index)

    spare = nodes * relations - 4 * edges
    mostly_unused = spare * layer.heads * layer.out_channels > _FEW_VALUES
    if mostly_unused and torch.compiler.is_compiling():  # The number of used pairs would break the graph.
        if nodes * relations > edges * x.shape[1]:
            raise NotCovered("under torch.compile, it has too few edges for its nodes and relations")
        mostly_unused = False
    ends = plain(edge_index).long()
    relation = torch.arange(relations, device=x.device).index_select(0, edge_type)  # Checks their range.
    values, pairs, node = (_used_pairs if mostly_unused else _all_pairs)(
        x, _relation_weights(layer), ends, relation
    )
    queries, keys = (values @ torch.cat([layer.q, layer.k], 1)).chunk(2, 1)
    heads, slope = queries.shape[1], float(layer.negative_slope)
    bias = None if features is None else _edge_scores(layer, features)

    if layer.attention_mode == "multiplicative-self-attention":
        products = keys.index_select(0, pairs[0]) * queries.index_select(0, pairs[1])
        bias, slope = products if bias is None else products * bias, 1.0
        queries = keys = torch.zeros_like(keys)
        values = values.view(-1, layer.heads, 1, layer.out_channels).expand(-1, -1, layer.dim, -1).flatten(1)
    elif layer.attention_mechanism == "across-relation":
        bias = queries.index_select(0, pairs[1]) if bias is None else bias + queries.index_select(0, pairs[1])
    if layer.attention_mechanism == "across-relation":  # The softmax is per node, and not per pair.
        queries, pairs = keys.new_zeros(nodes, heads), torch.stack([pairs[0], ends[1]])

    dropout = float(layer.dropout) if layer.training else 0.0
    operands = Operands(queries, keys, values, None, bias, seed=new_seed(dropout, x.device))
    out, weights = attend(
        operands, pairs, GraphOptions("additive", heads, slope=slope, dropout=dropout), backend
    )
    if layer.attention_mechanism == "within-relation":
        width = out.shape[1]
        out = (
            out.view(nodes, relations, width).sum(1)
            if node is None
            else out.new_zeros(nodes, width).index_add(0, node, out)
        )
    out = layer.update(out.view(nodes, layer.heads, layer.dim * layer.out_channels))
    return (out, (edge_index, cast(weights, values.dtype))) if listed else out
