"""The relation bitmask: bit r of edges[b, i, j] means that i receives from j through relation r."""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_RELATIONS = 8
MAX_NODES = 512  # A graph of the bitmask kernels. Larger ones are listed as edges.

_BITS = frozenset(range(MAX_RELATIONS))


def check_relations(relations: tuple[int, ...]) -> None:
    if not relations or len(_BITS & frozenset(relations)) != len(relations):
        raise ValueError(
            f"relations must be 1 to 8 different bit numbers from 0 to 7, got {relations}. "
            "AMGNConv takes an edge list with any number of relations."
        )


def check_edges(edges: Tensor, graphs: int, count: int) -> None:
    if edges.dtype != torch.uint8 or edges.shape != (graphs, count, count):
        raise ValueError(
            f"edges must be a uint8 bitmask of shape {(graphs, count, count)}, got {edges.dtype} "
            f"{tuple(edges.shape)}. Make one with pack_edge_types, pack_masks or pack_edge_index."
        )


def unpack_edges(edges: Tensor, relations: Sequence[int]) -> Tensor:
    """Split a bitmask into one mask for each relation.

    Args:
        edges: (B, N, N) uint8.
        relations: The R bit numbers to take.

    Returns:
        (B, R, N, N) bool, receiver then sender.
    """
    return torch.stack([edges & (1 << relation) != 0 for relation in relations], 1)


def type_bits(types: Tensor) -> Tensor:
    """`pack_edge_types` for types that are known to be in range."""
    return ((1 << types.to(torch.int16)) >> 1).to(torch.uint8)


def list_links(edges: Tensor, relations: int) -> tuple[Tensor, Tensor]:
    """(B, N, N) uint8 -> a (2, E) edge_index over all B N nodes, and each edge's bit below `relations`."""
    count, cells = edges.shape[1], edges.flatten()
    cell = cells.nonzero()[:, 0]
    link, relation = unpack_edges(cells.index_select(0, cell), range(relations)).nonzero().unbind(1)
    cell = cell.index_select(0, link)
    receiver = cell // count
    return torch.stack([receiver - receiver % count + cell % count, receiver]), relation


def take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, in the form whose gradient is summed in a fixed order on this device."""
    return rows.index_select(0, index) if rows.is_cpu else rows[index]
