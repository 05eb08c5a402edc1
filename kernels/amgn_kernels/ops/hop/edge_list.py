"""A hop over an edge list: for `AMGNConv`, and for graphs that are too large for the bitmask kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from amgn_kernels.ops.bitmask import MAX_RELATIONS, list_links
from amgn_kernels.ops.graph_aggregate.products import edge_products
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.op import attend
from amgn_kernels.ops.hop.arguments import Update
from amgn_kernels.ops.numbering import distinct
from amgn_kernels.ops.projection.op import project
from amgn_kernels.runtime.arguments import no_autocast


def hop(nodes: Tensor, edges: Tensor, updates: Sequence[Update], backend: str) -> Tensor:
    """`hop_update`, with its shapes. The batch is one graph."""
    return update_rows(nodes.flatten(0, 1), *list_links(edges, MAX_RELATIONS), updates, backend)[0].view_as(
        nodes
    )


def _places(groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each group, twice each relation's place in it, or -1. The last column is for all later relations."""
    table = [[-1] * (max(map(max, groups)) + 2) for _ in groups]
    for row, group in zip(table, groups, strict=True):
        for place, relation in enumerate(group):
            row[relation] = 2 * place
    return table


def update_rows(
    rows: Tensor,
    edge_index: Tensor,
    edge_type: Tensor,
    updates: Sequence[Update],
    backend: str,
    with_weights: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Apply each update in turn. Sharing the edges out among them waits for a GPU.

    Only rows that have an edge are read, and only those that receive are projected. No tensor has a row for each
    node and relation, so the cost does not grow with the number of relations.

    Args:
        rows: (nodes, D).
        edge_index: (2, edges) int64, in range.
        edge_type: (edges,) int64, not negative.
        backend: One that has been chosen, and not "auto".

    Returns:
        (nodes, D), and `with_weights` each update's (edges,) attention, which is zero outside its group.
    """
    nodes, table = len(rows), edge_type.new_tensor(_places([u.options.relations for u in updates]))
    places = table.index_select(1, edge_type.clamp(max=table.shape[1] - 1))
    group, edge = (places >= 0).nonzero().unbind(1)
    place, (sender, receiver) = places[group, edge], edge_index[:, edge]
    used, slot = distinct(receiver.add(group, alpha=nodes), len(updates) * nodes)
    numbers = torch.arange(len(updates) + 1, device=rows.device)
    first_slots = torch.searchsorted(used, numbers * nodes)
    edge_counts, slot_counts = torch.stack([torch.searchsorted(group, numbers), first_slots]).diff().tolist()
    # An edge's score is two products: each of its ends with that end's row of the score weights.
    products = torch.stack([receiver, place, sender, place + 1], 1).split(edge_counts)
    links = torch.stack([sender, slot - first_slots[group]]).split(edge_counts, 1)
    zeros, attention = rows.new_zeros(nodes, 1, dtype=torch.float32), []
    with no_autocast(rows.device):
        for (score, proj, options), ends, own, receivers, ids in zip(
            updates,
            products,
            links,
            (used % max(nodes, 1)).split(slot_counts),
            edge.split(edge_counts),
            strict=True,
        ):
            bias = (
                edge_products(rows, score.flatten(0, 1), ends.view(-1, 2).T, backend)
                .view(-1, 2)
                .sum(1, keepdim=True)
            )
            operands = Operands(zeros[: len(receivers)], zeros, rows, edge_bias=bias)
            out, weights = attend(
                operands, own, GraphOptions("additive", 1, slope=options.slope), backend, with_weights
            )
            rows = rows.index_add(0, receivers, project(out, [proj], [None])[0].relu())
            if with_weights:
                attention.append(weights.new_zeros(len(edge_type)).index_copy(0, ids, weights[:, 0]))
    return rows, attention
