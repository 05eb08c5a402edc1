"""Checking the arguments of the ops on edge lists, so that no kernel reads outside a tensor."""

from typing import Any

import torch
from torch import Tensor

from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands, node_counts
from amgn_kernels.runtime.arguments import check_shape, common_device

INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def plain(edge_index: Any) -> Tensor:
    """The tensor inside PyG's EdgeIndex."""
    return (
        edge_index.as_tensor()
        if type(edge_index) is not Tensor and hasattr(edge_index, "as_tensor")
        else edge_index
    )


def check_edge_index(edge_index: Tensor) -> None:
    if edge_index.ndim != 2 or edge_index.shape[0] != 2 or edge_index.dtype not in INDEX_DTYPES:
        raise ValueError(
            f"edge_index must hold integers and have shape (2, edges), "
            f"got {edge_index.dtype} {tuple(edge_index.shape)}"
        )


def check_edge_type(edge_type: Tensor, edges: int) -> None:
    if edge_type.shape != (edges,) or edge_type.dtype not in INDEX_DTYPES:
        raise ValueError(
            f"edge_type must hold integers and have shape {(edges,)}, "
            f"got {edge_type.dtype} {tuple(edge_type.shape)}"
        )


def checked_indices(indices: Tensor, count: int) -> Tensor:
    """A vector of indices as int64. One outside range(count) is an error, found without waiting for a GPU."""
    return torch.arange(count, device=indices.device).index_select(0, indices)


def check_operands(operands: Operands, edge_index: Tensor, options: GraphOptions) -> torch.device:
    """Refuse every shape and dtype that would send a kernel outside a tensor."""
    check_edge_index(edge_index)
    query, key, value, score_weight, bias, edge_key, edge_value, attr, scale, types, _ = operands
    senders, receivers, loops = node_counts(operands, options)
    edges, width = edge_index.shape[1] + loops, query.shape[1]
    check_shape("query", query, (senders if options.by_sender else receivers, width))
    check_shape("key", key, (receivers if options.by_sender else senders, width))
    if score_weight is not None and score_weight.numel() != width * (2 if options.score == "additive" else 1):
        raise ValueError(f"score_weight does not fit {width} channels, got {tuple(score_weight.shape)}")
    if bias is not None and types is not None and bias.shape[:1] != (edges,):
        raise ValueError(
            f"edge_bias must have a row for each of {edges} edges; pass a row for each type as type_bias"
        )
    for name, scalars in (("edge_bias", bias), ("edge_scale", scale)):
        if scalars is not None:
            check_shape(name, scalars, (edges, options.heads))
    term = edge_value if edge_key is None else edge_key
    if term is not None:
        rows = edges if types is None and attr is None else term.shape[0]
        for name, table, columns in (
            ("edge_key", edge_key, width),
            ("edge_value", edge_value, value.shape[1]),
        ):
            if table is not None:
                check_shape(name, table, (rows, columns))
    if types is not None or attr is not None:
        if term is None or not term.shape[0] or (types is not None and attr is not None):
            raise ValueError(
                "pass either edge_type or edge_attr, with rows of edge_key or edge_value to choose from"
            )
        if attr is not None:
            check_shape("edge_attr", attr, (edges, term.shape[0]))
        elif types is not None:
            check_edge_type(types, edges)
    return common_device(edge_index, *[tensor for tensor in operands if tensor is not None])
