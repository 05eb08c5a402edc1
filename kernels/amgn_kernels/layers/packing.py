"""Making the relation bitmask from masks, a matrix of types or a list of edges."""

import warnings
from typing import Literal

import torch
from torch import Tensor

from amgn_kernels.ops.bitmask import MAX_RELATIONS, type_bits

Rows = Literal["receivers", "senders"]


def _require_range(values: Tensor, name: str, low: int, high: int) -> None:
    if values.is_floating_point():
        raise ValueError(f"{name} must hold integers, got {values.dtype}")
    if values.numel():
        least, most = torch.stack(values.long().aminmax()).tolist()
        if least < low or most > high:
            raise ValueError(f"{name} must lie in {low}..{high}, got {least}..{most}")


def _entries(matrices: Tensor, name: str, largest: int, rows: Rows | None) -> Tensor:
    """(..., N, N) whole numbers as integers, with a row for each receiver."""
    if rows not in (None, "receivers", "senders"):
        raise ValueError(f"rows must be 'receivers' or 'senders', got {rows!r}")
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"{name} must end in two axes of nodes, got {tuple(matrices.shape)}")
    if rows is None and matrices.dtype != torch.bool and not torch.equal(matrices, matrices.mT):
        advice = (
            "say which way its edges run: rows='senders' for PyG's to_dense_adj, or else rows='receivers'"
        )
        if matrices.is_floating_point():
            raise ValueError(f"the graph is directed, so {advice}")
        warnings.warn(f"the graph is directed, and its rows are taken for receivers; {advice}", stacklevel=3)
    if matrices.is_floating_point():
        if not torch.equal(matrices, matrices.round()):
            raise ValueError(
                f"{name} must hold integers, since a bitmask has no weights. graph_attention takes them."
            )
        matrices = matrices.long()
    if matrices.dtype != torch.bool:
        _require_range(matrices, name, 0, largest)
    return matrices.mT.contiguous() if rows == "senders" else matrices


def pack_masks(masks: Tensor, *, rows: Rows | None = None) -> Tensor:
    """Join one mask for each relation into a bitmask.

    Args:
        masks: (B, R, N, N) of bools, or of zeros and ones, with up to 8 relations.
        rows: As for `pack_edge_types`.

    Returns:
        (B, N, N) uint8.
    """
    if masks.ndim != 4 or not 1 <= masks.shape[1] <= MAX_RELATIONS:
        raise ValueError(
            f"masks must have shape (B, R, N, N) with R in 1..{MAX_RELATIONS}, got {tuple(masks.shape)}"
        )
    shifts = torch.arange(masks.shape[1], dtype=torch.uint8, device=masks.device)
    return (_entries(masks, "masks", 1, rows).to(torch.uint8) << shifts[:, None, None]).sum(
        1, dtype=torch.uint8
    )


def pack_edge_types(types: Tensor, *, rows: Rows | None = None) -> Tensor:
    """Turn a matrix of edge types, or a plain adjacency, into a bitmask.

    Args:
        types: (B, N, N) whole numbers of any dtype: 0 for no edge, and r + 1 for relation r.
        rows: Whether `types[b, i]` holds the edges that i receives, or those that it sends, as in PyG's
            `to_dense_adj`. A directed graph in floats must say. Any other has receivers by default.

    Returns:
        (B, N, N) uint8.
    """
    return type_bits(_entries(types, "edge types", MAX_RELATIONS, rows))


def pack_edge_index(
    edge_index: Tensor,
    edge_type: Tensor | None = None,
    *,
    num_nodes: int,
    batch: Tensor | None = None,
    max_num_nodes: int | None = None,
) -> Tensor:
    """Turn PyG's edge list into a bitmask.

    Args:
        edge_index: (2, E), senders then receivers.
        edge_type: (E,) relations from 0 to 7. By default all are 0.
        batch: (num_nodes,), each node's graph, sorted. By default there is one graph.
        max_num_nodes: N, by default the largest graph's size. As in PyG, a graph loses any later nodes.

    Returns:
        (B, N, N) uint8, with the nodes placed as `torch_geometric.utils.to_dense_batch` places them.
    """
    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise ValueError(f"edge_index must have shape (2, E), got {tuple(edge_index.shape)}")
    _require_range(edge_index, "edge_index", 0, num_nodes - 1)
    sender, receiver = edge_index.long()
    relation = torch.zeros_like(sender) if edge_type is None else edge_type
    if relation.shape != sender.shape:
        raise ValueError(f"edge_type must have shape {tuple(sender.shape)}, got {tuple(relation.shape)}")
    _require_range(relation, "edge_type", 0, MAX_RELATIONS - 1)
    batch = sender.new_zeros(num_nodes) if batch is None else batch
    if batch.shape != (num_nodes,) or (batch.diff() < 0).any() or (batch[sender] != batch[receiver]).any():
        raise ValueError("batch must be sorted with one entry a node, and no edge may join two graphs")
    sizes = torch.bincount(batch, minlength=1)
    local = torch.arange(num_nodes, device=batch.device) - (sizes.cumsum(0) - sizes)[batch]
    nodes = int(sizes.max()) if max_num_nodes is None else max_num_nodes
    if nodes < 0:
        raise ValueError(f"max_num_nodes must not be negative, got {nodes}")
    kept = (local[sender] < nodes) & (local[receiver] < nodes)
    sender, receiver, relation = sender[kept], receiver[kept], relation[kept]
    cell = (batch[receiver] * nodes + local[receiver]) * nodes + local[sender]
    if len((cell * MAX_RELATIONS + relation).unique()) != len(cell):
        raise ValueError(
            "an edge occurs twice with one type, which a bitmask cannot hold. Coalesce the edges, "
            "or use graph_attention."
        )
    edges = torch.zeros(len(sizes) * nodes * nodes, dtype=torch.uint8, device=cell.device)
    return edges.scatter_add_(0, cell, (1 << relation.long()).to(torch.uint8)).view(len(sizes), nodes, nodes)
