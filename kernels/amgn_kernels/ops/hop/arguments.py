"""The arguments and results of a hop, as its backends take and give them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amgn_kernels.ops.graph_attention.sorted_edges import check_ends
from amgn_kernels.ops.relation_attention.arguments import Options

HALVES = 16  # Rows of score weights, at most: a receiver's and a sender's for each of 8 relations.


class Update(NamedTuple):
    """One update of a hop."""

    score: Tensor  # (R, 2, D)
    proj: Tensor  # (D, D)
    options: Options


def new_hop_outputs(nodes: Tensor, updates: int, training: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and what the backward pass of G updates needs, which is empty for inference.

    `relu_mask` has G planes with a byte for each unit, and `states` G - 1 planes with the input of each
    update after the first. A plane is a flat (B, N, D), padded so that the next starts at a multiple of 16
    bytes. Only the rows that have an edge in that update are sure to be written.
    """
    plane = (nodes.numel() + 15) // 16 * 16
    relu_mask = nodes.new_empty(updates if training else 0, plane, dtype=torch.uint8)
    return nodes.new_empty(nodes.shape), relu_mask, nodes.new_empty(updates - 1 if training else 0, plane)


def places_of(relations: Sequence[int], types: int) -> list[int]:
    """Each type's place among these relations, or -1."""
    places = [-1] * types
    for place, relation in enumerate(relations):
        places[relation] = place
    return places


def check_edge_list(edge_index: Tensor, edge_type: Tensor, nodes: int) -> None:
    """Raise IndexError for a node or a type that cannot exist. On a GPU this waits for the device."""
    check_ends(edge_index, nodes, nodes)
    if edge_type.numel() and (least := int(edge_type.min())) < 0:
        raise IndexError(f"edge_type must not be negative, got {least}")
