"""Packing and unpacking the relation bitmask: bit r of edges[b, i, j] means that i hears j through r."""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_RELATIONS = 8


def _require_range(values: Tensor, name: str, low: int, high: int) -> None:
    if values.is_floating_point():
        raise ValueError(f"{name} must hold integers, got {values.dtype}")
    if values.numel():
        least, most = torch.stack(values.long().aminmax()).tolist()
        if least < low or most > high:
            raise ValueError(f"{name} must lie in {low}..{high}, got {least}..{most}")


def unpack_edges(edges: Tensor, relations: Sequence[int]) -> Tensor:
    """(B, N, N) uint8 -> (B, R, N, N) bool, one mask for each of `relations`."""
    return torch.stack([edges & (1 << relation) != 0 for relation in relations], 1)


def pack_masks(masks: Tensor) -> Tensor:
    """(B, R, N, N) bool, receiver then sender -> (B, N, N) uint8."""
    if masks.dtype != torch.bool or masks.ndim != 4 or not 1 <= masks.shape[1] <= MAX_RELATIONS:
        raise ValueError(
            f"masks must be bool (B, R, N, N) with R in 1..{MAX_RELATIONS}, "
            f"got {masks.dtype} {tuple(masks.shape)}"
        )
    shifts = torch.arange(masks.shape[1], dtype=torch.uint8, device=masks.device)
    return (masks.to(torch.uint8) << shifts[:, None, None]).sum(1, dtype=torch.uint8)


def pack_edge_types(types: Tensor) -> Tensor:
    """(B, N, N) integers, 0 for no edge and r + 1 for relation r -> (B, N, N) uint8."""
    _require_range(types, "edge types", 0, MAX_RELATIONS)
    return ((1 << types.to(torch.int16)) >> 1).to(torch.uint8)


def pack_edge_index(
    edge_index: Tensor, edge_type: Tensor | None = None, *, num_nodes: int, batch: Tensor | None = None
) -> Tensor:
    """PyG's (2, E) senders and receivers, with (E,) relations from 0 -> (B, N, N) uint8.

    `batch` (num_nodes,) is PyG's sorted graph number of each node; without it there is one graph.
    Nodes are placed as `torch_geometric.utils.to_dense_batch` places them.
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
    edges = scatter_edges(
        batch[receiver], local[receiver], local[sender], relation, len(sizes), int(sizes.max())
    )
    if edges is None:
        raise ValueError(
            "an edge occurs twice with one type, which a bitmask cannot hold. Coalesce the edges."
        )
    return edges


def scatter_edges(
    graph: Tensor, receiver: Tensor, sender: Tensor, relation: Tensor, graphs: int, nodes: int
) -> Tensor | None:
    """Four (E,) lists -> (graphs, nodes, nodes) uint8, or None if an edge occurs twice."""
    cell = (graph * nodes + receiver) * nodes + sender
    bits = (1 << relation.long()).to(torch.uint8)
    edges = torch.zeros(graphs * nodes * nodes, dtype=torch.uint8, device=cell.device).scatter_add_(
        0, cell, bits
    )
    # Adding a bit twice carries, which leaves fewer set bits than edges. Count them a byte at a time.
    count = edges - ((edges >> 1) & 0x55)
    count = (count & 0x33) + ((count >> 2) & 0x33)
    if int(((count + (count >> 4)) & 0x0F).sum()) != len(cell):
        return None
    return edges.view(graphs, nodes, nodes)
