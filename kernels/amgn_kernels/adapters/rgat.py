"""PyG's RGATConv, with each "pair" of a node and a relation projected once, and not once per edge."""

import math
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.adapters.common import (
    NotCovered,
    add_to,
    check_features,
    checked_indices,
    is_plain_linear,
    linear,
    parameter,
)
from amgn_kernels.adapters.message_passing import check_call, edge_features, plain, wants_weights
from amgn_kernels.ops.dropout import new_seed
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.op import attend
from amgn_kernels.runtime.arguments import cast

_FEW_VALUES = 1 << 16  # This many unused numbers are too few to matter for memory.
_FEW_PRODUCTS = 1 << 25  # This many products on unused pairs cost less than finding the used ones.
_MARKED_RANGE = 8  # Sorting a number costs about as much as passing over this many.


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


def _unique(numbers: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`numbers.unique(return_inverse=True)` for numbers in range(count). A short range needs no sort."""
    if count > _MARKED_RANGE * numbers.numel():
        return numbers.unique(return_inverse=True)
    seen = numbers.new_zeros(count, dtype=torch.bool).index_fill_(0, numbers.flatten(), True)
    return seen.nonzero()[:, 0], seen.cumsum(0).take(numbers).sub_(1)


def _used_pairs(x: Tensor, weight: Tensor, ends: Tensor, relation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for only the pairs that edges touch, and the node of each."""
    nodes, relations = x.shape[0], weight.shape[0]
    numbers = checked_indices(ends.flatten(), nodes).view_as(ends).add_(relation, alpha=nodes)
    used, pairs = _unique(numbers, nodes * relations)
    counts = torch.searchsorted(used, torch.arange(relations + 1, device=x.device) * nodes).diff().tolist()
    node = used.remainder_(nodes)
    rows = [
        part @ matrix
        for part, matrix in zip(x.index_select(0, node).split(counts), weight.unbind(), strict=True)
    ]
    return torch.cat(rows), pairs, node


def _skips_unused(weight: Tensor, nodes: int, edges: int, ends: int) -> bool:
    """Whether to project only the pairs that lie at this many ends of each edge."""
    relations, inputs, width = weight.shape
    pairs = nodes * relations
    outgrows_original = pairs > edges * inputs and pairs * width > _FEW_VALUES
    if torch.compiler.is_compiling():  # The number of used pairs would break the graph.
        if outgrows_original:
            raise NotCovered("under torch.compile, it has too few edges for its nodes and relations")
        return False
    unused = math.exp(-ends * edges / max(pairs, 1))  # Their share, if edges fall at random.
    return outgrows_original or (unused > 0.2 and unused * pairs * width * (inputs + 32) > _FEW_PRODUCTS)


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

    ends, relation = plain(edge_index).long(), checked_indices(edge_type, relations)
    weight, per_node = _relation_weights(layer), layer.attention_mechanism == "across-relation"
    q, k = parameter(layer, "q"), parameter(layer, "k")
    heads, slope = q.shape[1], float(layer.negative_slope)
    # With a softmax per node, a receiver's pair gives only a score, and needs no values.
    tabled = per_node and nodes * relations * heads <= _MARKED_RANGE * edges
    skips = _skips_unused(weight, nodes, edges, 1 if tabled else 2)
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
