"""PyG's RGCNConv and FastRGCNConv. Senders are averaged by receiver and relation, and then projected."""

import sys
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.adapters.common import NotCovered, add_to, check_features, parameter
from amgn_kernels.adapters.message_passing import check_call, edge_types
from amgn_kernels.adapters.pairs import skips_unused, used_pairs
from amgn_kernels.ops.graph_aggregate.arguments import AggregateOptions, Operands
from amgn_kernels.ops.graph_aggregate.op import aggregate
from amgn_kernels.ops.graph_attention.checks import checked_indices, plain
from amgn_kernels.ops.graph_attention.sorted_edges import range_error
from amgn_kernels.ops.numbering import distinct
from amgn_kernels.runtime.arguments import cast

AGGREGATIONS = ("SumAggregation", "MeanAggregation")


def _reduce(
    rows: Tensor,
    sender: Tensor,
    receiver: Tensor,
    count: int,
    how: str,
    backend: str,
    weight: Tensor | None = None,
) -> Tensor:
    ends, options = torch.stack([sender, receiver]), AggregateOptions(count, reduce=how)
    return aggregate(Operands(rows[None], None, weight), ends, None, options, backend).squeeze(0)


def _from_features(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    relation: Tensor,
    nodes: int,
    how: str,
    backend: str,
    out: Tensor | None,
) -> Tensor:
    """The (nodes, out) sum over relations, added to any `out`."""
    relations, (sender, receiver) = weight.shape[0], ends
    if skips_unused(x, weight, nodes, sender.shape[0], 1):
        pairs = used_pairs(receiver, relation, nodes, relations)
        rows = pairs.transform(_reduce(x, sender, pairs.row, len(pairs.node), how, backend), weight)
        each = torch.arange(len(rows), device=rows.device)
        return add_to(_reduce(rows, each, pairs.node, nodes, "sum", backend), out)
    rows = _reduce(x, sender, relation.add(receiver, alpha=relations), nodes * relations, how, backend)
    if weight.ndim == 4:
        rows = rows.view(nodes, *weight.shape[:3])
        return add_to(torch.einsum("nrbi,rbio->nbo", rows, weight).flatten(1), out)
    rows, joined = rows.view(nodes, -1), weight.flatten(0, 1)
    return rows @ joined if out is None else torch.addmm(out, rows, joined)


def _from_identities(weight: Tensor, ends: Tensor, relation: Tensor, how: str, backend: str) -> Tensor:
    """The same for nodes with no features, where a message is the sender's row of its relation's matrix."""
    relations, nodes, _ = weight.shape
    sender, receiver = checked_indices(ends.flatten(), nodes).view_as(ends)
    shares = None
    if how == "mean":
        pair = distinct(receiver.add(relation, alpha=nodes), nodes * relations)[1]
        shares = torch.bincount(pair).reciprocal().take(pair)
    return _reduce(
        weight.flatten(0, 1), sender.add(relation, alpha=nodes), receiver, nodes, "sum", backend, shares
    )


def rgcn(layer: Any, backend: str, x: Any, edge_index: Any, edge_type: Any = None) -> Tensor:
    """RGCNConv, which sums into float32."""
    check_call(layer, edge_index, AGGREGATIONS)
    how = "mean" if type(layer.aggr_module).__name__ == "MeanAggregation" else "sum"
    pyg: Any = sys.modules["torch_geometric"]
    may_segment = pyg.typing.WITH_SEGMM and pyg.backend.use_segment_matmul is not False
    if (
        may_segment
        and how == "mean"
        and x is not None
        and layer.num_bases is None
        and layer.num_blocks is None
    ):
        raise NotCovered(
            "with pyg-lib, it may average over all relations at once; "
            "set torch_geometric.backend.use_segment_matmul = False"
        )
    out = _convolve(layer, backend, x, edge_index, edge_type, how)
    return cast(out, torch.promote_types(out.dtype, torch.get_default_dtype()))


def fast_rgcn(layer: Any, backend: str, x: Any, edge_index: Any, edge_type: Any = None) -> Tensor:
    """FastRGCNConv, which goes by its `aggr`, and not by that module."""
    check_call(layer, edge_index, AGGREGATIONS)
    if layer.aggr not in ("add", "sum", "mean"):
        raise NotCovered(f"it has aggr={layer.aggr!r}")
    return _convolve(layer, backend, x, edge_index, edge_type, "mean" if layer.aggr == "mean" else "sum")


def _convolve(layer: Any, backend: str, x: Any, edge_index: Any, edge_type: Any, how: str) -> Tensor:
    weight, root, bias = (parameter(layer, name) for name in ("weight", "root", "bias"))
    source, target = x if isinstance(x, tuple) and len(x) == 2 else (x, x)
    if x is None and (layer.num_blocks is not None or torch.compiler.is_compiling()):
        raise NotCovered("it has no features, and has blocks or is under torch.compile")
    for features in (weight.flatten(1),) if x is None else (source, target):
        check_features(features, backend, op="graph_aggregate")
    ends, relations = plain(edge_index).long(), layer.num_relations
    edge_type = edge_types(edge_type, ends)
    if not ends.shape[1] or (x is not None and not target.shape[0]):
        raise NotCovered("it has no edges")
    if torch.compiler.is_compiling():
        edge_type = checked_indices(edge_type, relations)
    elif not edge_type.is_cpu:  # Any gather asserts the range, in one launch and without waiting.
        weight.new_empty(relations).index_select(0, edge_type)
    elif range_error("edge_type", edge_type, relations):  # With blocks, PyG passes over such edges.
        raise NotCovered("edge_type is out of range")
    if layer.num_bases is not None:
        weight = (layer.comp @ weight.flatten(1)).view(relations, *weight.shape[1:])
    if x is None:
        return add_to(add_to(_from_identities(weight, ends, edge_type, how, backend), root), bias)
    own = bias if root is None else target @ root if bias is None else torch.addmm(bias, target, root)
    out = _from_features(source, weight, ends, edge_type, target.shape[0], how, backend, own)
    return out if bias is None else cast(out, torch.promote_types(out.dtype, bias.dtype))
