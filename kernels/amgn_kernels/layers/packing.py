"""Making the relation bitmask from masks, a matrix of types or a list of edges."""

import torch
from torch import Tensor

from amgn_kernels.ops.bitmask import MAX_RELATIONS, type_bits


def _require_range(values: Tensor, name: str, low: int, high: int) -> None:
    if values.is_floating_point():
        raise ValueError(f"{name} must hold integers, got {values.dtype}")
    if values.numel():
        least, most = torch.stack(values.long().aminmax()).tolist()
        if least < low or most > high:
            raise ValueError(f"{name} must lie in {low}..{high}, got {least}..{most}")


def pack_masks(masks: Tensor) -> Tensor:
    """Join one mask for each relation into a bitmask.

    Args:
        masks: (B, R, N, N) bool, receiver then sender, with up to 8 relations.

    Returns:
        (B, N, N) uint8.
    """
    if masks.dtype != torch.bool or masks.ndim != 4 or not 1 <= masks.shape[1] <= MAX_RELATIONS:
        raise ValueError(
            f"masks must be bool (B, R, N, N) with R in 1..{MAX_RELATIONS}, "
            f"got {masks.dtype} {tuple(masks.shape)}"
        )
    shifts = torch.arange(masks.shape[1], dtype=torch.uint8, device=masks.device)
    return (masks.to(torch.uint8) << shifts[:, None, None]).sum(1, dtype=torch.uint8)


def pack_edge_types(types: Tensor) -> Tensor:
    """Turn a matrix of edge types into a bitmask.

    Args:
        types: (B, N, N) integers: 0 for no edge, and r + 1 for relation r.

    Returns:
        (B, N, N) uint8.
    """
    _require_range(types, "edge types", 0, MAX_RELATIONS)
    return type_bits(types)


def pack_edge_index(
    edge_index: Tensor, edge_type: Tensor | None = None, *, num_nodes: int, batch: Tensor | None = None
) -> Tensor:
    """Turn PyG's edge list into a bitmask.

    Args:
        edge_index: (2, E), senders then receivers.
        edge_type: (E,) relations from 0 to 7. By default all are 0.
        batch: (num_nodes,), each node's graph, sorted. By default there is one graph.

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
    nodes = int(sizes.max())
    cell = (batch[receiver] * nodes + local[receiver]) * nodes + local[sender]
    if len((cell * MAX_RELATIONS + relation).unique()) != len(cell):
        raise ValueError(
            "an edge occurs twice with one type, which a bitmask cannot hold. Coalesce the edges, "
            "or use graph_attention."
        )
    edges = torch.zeros(len(sizes) * nodes * nodes, dtype=torch.uint8, device=cell.device)
    return edges.scatter_add_(0, cell, (1 << relation.long()).to(torch.uint8)).view(len(sizes), nodes, nodes)
