"""A hop on `graph_attention`, for graphs that are too large for the bitmask kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.ops.bitmask import MAX_RELATIONS, list_links, take
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.op import attend
from amgn_kernels.ops.hop.arguments import Update
from amgn_kernels.ops.projection.op import project
from amgn_kernels.runtime.arguments import no_autocast


def hop(nodes: Tensor, edges: Tensor, updates: Sequence[Update], backend: str) -> Tensor:
    """`hop_update`, with its shapes. Listing the links waits for a GPU.

    The batch is one graph. Only the rows that have an edge are gathered, and only receivers are projected.
    """
    edge_index, bit = list_links(edges, MAX_RELATIONS)
    relation_of = torch.full((len(updates), MAX_RELATIONS), -1)
    for row, update in zip(relation_of, updates, strict=True):
        row[list(update.options.relations)] = torch.arange(len(update.options.relations))
    relations = relation_of.to(bit.device)[:, bit]
    used = (relations >= 0).any(0)
    kept, edge_index = edge_index[:, used].unique(return_inverse=True)
    flat = nodes.flatten(0, 1)
    rows = flat.index_select(0, kept)
    with no_autocast(nodes.device):
        for update, relation in zip(updates, relations[:, used], strict=True):
            own = relation >= 0
            rows = _update(rows, edge_index[:, own], relation[own], update, backend)
    return flat.index_copy(0, kept, rows).view_as(nodes)


def _update(rows: Tensor, edge_index: Tensor, relation: Tensor, update: Update, backend: str) -> Tensor:
    """(rows, D) after one update, whose (2, links) `edge_index` is sorted by receiver."""
    score, proj, options = update
    table = F.linear(rows.float(), score.float().flatten(0, 1)).flatten()
    sending, receiving = 2 * (edge_index * len(score) + relation)
    bias = (take(table, receiving) + take(table, sending + 1))[:, None]
    receivers, slot = edge_index[1].unique_consecutive(return_inverse=True)
    zeros = bias.new_zeros(len(rows), 1)
    operands = Operands(zeros[: len(receivers)], zeros, rows, edge_bias=bias)
    listed = GraphOptions("additive", 1, slope=options.slope)
    aggregated = attend(operands, torch.stack([edge_index[0], slot]), listed, backend)[0]
    return rows.index_add(0, receivers, project(aggregated, [proj], [None])[0].relu())
