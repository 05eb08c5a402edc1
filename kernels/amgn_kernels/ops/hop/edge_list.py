"""A hop over an edge list: for `AMGNConv`, and for graphs that are too large for the bitmask kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.ops.bitmask import MAX_RELATIONS, list_links
from amgn_kernels.ops.graph_aggregate.products import edge_products
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.op import attend
from amgn_kernels.ops.graph_attention.sorted_edges import MAX_COUNT
from amgn_kernels.ops.hop import edge_list_cpp
from amgn_kernels.ops.hop.arguments import Update, check_edge_list, places_of
from amgn_kernels.ops.numbering import distinct
from amgn_kernels.ops.projection.op import CACHED_WEIGHTS, project
from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.runtime.arguments import no_autocast
from amgn_kernels.runtime.fallback import needs_reference, reference_gradients
from amgn_kernels.runtime.torch_private import is_traced


def hop(nodes: Tensor, edges: Tensor, updates: Sequence[Update], backend: str) -> Tensor:
    """`hop_update`, with its shapes. The batch is one graph."""
    return update_rows(nodes.flatten(0, 1), *list_links(edges, MAX_RELATIONS), updates, backend)[0].view_as(
        nodes
    )


class _NativeHop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Sequence[Options], edge_index: Tensor, edge_type: Tensor, *inputs: Tensor
    ) -> Tensor:
        out, saved = edge_list_cpp.hop_forward(
            inputs[0], (edge_index, edge_type), _updates(inputs[1:], options), True
        )
        ctx.save_for_backward(edge_index, edge_type, *inputs, *saved)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, options = ctx.saved_tensors, ctx.options
        edges, inputs, saved = tensors[:2], tensors[2 : 3 + 2 * len(options)], tensors[3 + 2 * len(options) :]
        if not needs_reference(grad):
            return (
                None,
                None,
                None,
                *edge_list_cpp.hop_backward(grad, edges, _updates(inputs[1:], options), saved),
            )

        def reference(x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
            return _compose(x, edges[0], edges[1], _updates(weights, options), "reference", False)[:1]

        return (
            None,
            None,
            None,
            *reference_gradients("hop_update", reference, inputs, ctx.needs_input_grad[3:], [grad]),
        )


def _updates(weights: Sequence[Tensor], options: Sequence[Options]) -> list[Update]:
    return list(map(Update, weights[::2], weights[1::2], options))


def update_rows(
    rows: Tensor,
    edge_index: Tensor,
    edge_type: Tensor,
    updates: Sequence[Update],
    backend: str,
    with_weights: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Apply each update in turn. Sharing the edges out among them waits for a GPU.

    Only rows that have an edge are read, and only those that receive are projected. No tensor has a row for
    each node and relation, so the cost does not grow with the number of relations.

    Args:
        rows: (nodes, D).
        edge_index: (2, edges) int64.
        edge_type: (edges,) int64.
        backend: One that has been chosen, and not "auto".

    Returns:
        (nodes, D), and `with_weights` each update's (edges,) attention, which is zero outside its group.
    """
    small = 0 < rows.shape[1] ** 2 <= CACHED_WEIGHTS and max(len(rows), len(edge_type)) < MAX_COUNT
    if backend != "cpp" or rows.dtype != torch.float32 or with_weights or is_traced(rows) or not small:
        return _compose(rows, edge_index, edge_type, updates, backend, with_weights)
    edges = edge_index.contiguous(), edge_type.contiguous()
    if not torch.is_grad_enabled():
        return edge_list_cpp.hop_forward(rows, edges, updates, False)[0], []
    weights = [weight for update in updates for weight in (update.score, update.proj)]
    return _NativeHop.apply([update.options for update in updates], *edges, rows, *weights), []


def _compose(
    rows: Tensor,
    edge_index: Tensor,
    edge_type: Tensor,
    updates: Sequence[Update],
    backend: str,
    with_weights: bool,
) -> tuple[Tensor, list[Tensor]]:
    """The same from the other ops, on any backend."""
    nodes, types = len(rows), max(max(update.options.relations) for update in updates) + 1
    check_edge_list(edge_index, edge_type, nodes)
    table = edge_type.new_tensor([places_of(update.options.relations, types + 1) for update in updates])
    places = table.index_select(1, edge_type.clamp(max=types))
    group, edge = (places >= 0).nonzero().unbind(1)
    place, (sender, receiver) = 2 * places[group, edge], edge_index[:, edge]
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
