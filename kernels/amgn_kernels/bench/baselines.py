"""What a careful user would write without this project.

Each takes the graphs once, untimed, in the form that suits it, and returns an op. The fused ops get no such
preparation: they read the bitmask on every call.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.layers.packing import pack_masks
from amgn_kernels.ops.bitmask import list_links, unpack_edges
from amgn_kernels.parity import Groups, Op, in_turn

SLOPE = 0.2
Linear = Callable[[Tensor, Tensor], Tensor]

# Attention: `op(receiver_score, sender_score, values)`, with the shapes of `relation_attention`.


def _masked_scores(absent: Tensor, receiver: Tensor, sender: Tensor) -> Tensor:
    """(B, H, N, R, N), with the lowest float where there is no link."""
    scores = F.leaky_relu(receiver.mT[..., None] + sender.contiguous()[:, :, None], SLOPE)
    return scores.masked_fill(absent, torch.finfo(scores.dtype).min)


def _dense(absent: Tensor, receives: Tensor, receiver: Tensor, sender: Tensor, values: Tensor) -> Tensor:
    scores = _masked_scores(absent, receiver, sender)
    alpha = scores.flatten(3).softmax(-1).view_as(scores).sum(3)
    return (alpha * receives).to(values.dtype) @ values


def _sdpa(absent: Tensor, receives: Tensor, receiver: Tensor, sender: Tensor, values: Tensor) -> Tensor:
    # Queries and keys are zeros, and the scores go in as the mask. Fused kernels want one width, in eights.
    bias = torch.where(receives, _masked_scores(absent, receiver, sender).logsumexp(3), 0)
    dim = values.shape[-1]
    padded = F.pad(values, (0, -dim % 8)) if values.is_cuda else values
    zeros = torch.zeros_like(padded)
    return F.scaled_dot_product_attention(zeros, zeros, padded, bias.to(values.dtype))[..., :dim] * receives


def _masks(edges: Tensor, relations: Sequence[int]) -> tuple[Tensor, Tensor]:
    linked = unpack_edges(edges, relations).transpose(1, 2).contiguous()[:, None]
    return ~linked, linked.flatten(3).any(-1, keepdim=True)


@cache
def _compile(function: Op) -> Op:
    return torch.compile(function, fullgraph=True, dynamic=False)


def dense_attention(edges: Tensor, relations: Sequence[int]) -> Op:
    """A masked softmax in eager PyTorch."""
    return partial(_dense, *_masks(edges, relations))


def compiled_attention(edges: Tensor, relations: Sequence[int]) -> Op:
    return partial(_compile(_dense), *_masks(edges, relations))


def sdpa_attention(edges: Tensor, relations: Sequence[int]) -> Op:
    return partial(_sdpa, *_masks(edges, relations))


def flex_attention(edges: Tensor, relations: Sequence[int]) -> Op:
    """FlexAttention, which computes the scores inside its kernel."""
    from torch.nn.attention import flex_attention as flex

    cells, (graphs, count, _) = pack_masks(unpack_edges(edges, relations)).int(), edges.shape
    blocks = flex.create_block_mask(
        lambda b, h, i, j: cells[b, i, j] != 0, graphs, None, count, count, edges.device
    )

    def op(receiver: Tensor, sender: Tensor, values: Tensor) -> Tensor:
        heads, dim = values.shape[1], values.shape[-1]
        # A GPU's kernel holds a head's whole width, so wide values are cut into heads of 64.
        cuts = -(-dim // 64) if values.is_cuda and dim > 128 else 1
        if cuts > 1:
            values = (
                F.pad(values, (0, 64 * cuts - dim)).unflatten(3, (cuts, 64)).transpose(2, 3).flatten(1, 2)
            )
        # It differentiates a captured tensor only if that is indexed once.
        own, other = ([s.float().contiguous() for s in side.unbind(2)] for side in (receiver, sender))

        def score(zero: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            cell, head = cells[b, i, j], h // cuts
            scores = [
                torch.where(cell & (1 << r) != 0, F.leaky_relu(s[b, head, i] + t[b, head, j], SLOPE), -1e30)
                for r, (s, t) in enumerate(zip(own, other, strict=True))
            ]
            return zero + reduce(torch.logaddexp, scores)

        zeros = values.new_zeros(*values.shape[:3], 16)
        out = _compile(flex.flex_attention)(zeros, zeros, values, score, blocks)
        return out.unflatten(1, (heads, cuts)).transpose(2, 3).flatten(3)[..., :dim]

    return op


class _Links:
    """Edge lists, sorted by receiver, over the rows of the flattened batch or over those in `kept`."""

    def __init__(self, edges: Tensor, relations: Sequence[int], kept: Tensor | None = None) -> None:
        graph, i, self.relation, j = unpack_edges(edges, relations).transpose(1, 2).nonzero().unbind(1)
        ends = torch.stack([i, j]) + graph * edges.shape[1]
        self.receiver, self.sender = ends if kept is None else torch.searchsorted(kept, ends)
        self.active, self.slot, counts = self.receiver.unique_consecutive(True, True)
        self.offsets = counts.cumsum(0) - counts
        own, other = (2 * (end * len(relations) + self.relation) for end in (self.receiver, self.sender))
        self._own, self._other = own, other + 1

    def scores(self, table: Tensor) -> Tensor:
        """Each link's score, from (rows, R, 2) scores as a receiver and as a sender."""
        table = table.flatten()
        return F.leaky_relu(table.index_select(0, self._own) + table.index_select(0, self._other), SLOPE)

    def aggregate(self, table: Tensor, rows: Tensor) -> Tensor:
        """The weighted mean of `rows` for each active receiver."""
        scores, slot = self.scores(table), self.slot
        largest = scores.new_empty(len(self.active))
        largest.scatter_reduce_(0, slot, scores.detach(), "amax", include_self=False)
        numerators = (scores - largest.index_select(0, slot)).exp()
        alpha = numerators / torch.zeros_like(largest).index_add_(0, slot, numerators).index_select(0, slot)
        return F.embedding_bag(self.sender, rows, self.offsets, mode="sum", per_sample_weights=alpha)


def sparse_attention(edges: Tensor, relations: Sequence[int]) -> Op:
    """Edge lists and embedding_bag, with each head as a graph of its own."""
    links_for = cache(lambda heads: _Links(edges.repeat_interleave(heads, 0), relations))

    def op(receiver: Tensor, sender: Tensor, values: Tensor) -> Tensor:
        links, rows = links_for(values.shape[1]), values.flatten(0, 2)
        aggregated = links.aggregate(torch.stack([receiver.mT, sender.mT], -1), rows)
        return torch.zeros_like(rows).index_copy_(0, links.active, aggregated).view_as(values)

    return op


# Attention over edges: `op(query, key, value)`, each (B N, heads, channels), with dot-product scores.


def edge_list(edges: Tensor) -> Tensor:
    """The (2, E) senders and receivers of all linked pairs, over the rows of the flattened batch."""
    return list_links((edges != 0).to(torch.uint8), 1)[0]


def _scatter(sender: Tensor, receiver: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = (query.index_select(0, receiver) * key.index_select(0, sender)).sum(2) * query.shape[2] ** -0.5
    zeros, slots = scores.new_zeros(query.shape[:2]), receiver[:, None].expand_as(scores)
    largest = zeros.scatter_reduce(0, slots, scores.detach(), "amax", include_self=False)
    powers = (scores - largest.index_select(0, receiver)).exp()
    alpha = powers / zeros.index_add(0, receiver, powers).index_select(0, receiver)
    return torch.zeros_like(value).index_add(0, receiver, value.index_select(0, sender) * alpha[..., None])


def _masked_sdpa(edges: Tensor, _: Any) -> Op:
    """Each graph as a padded sequence. A node with no edge attends to all, and is then zeroed."""
    receives = edges.any(2, keepdim=True)[:, None].bool()
    allowed = (edges != 0)[:, None] | ~receives

    def op(*rows: Tensor) -> Tensor:
        query, key, value = (tensor.unflatten(0, edges.shape[:2]).transpose(1, 2) for tensor in rows)
        return (
            (F.scaled_dot_product_attention(query, key, value, allowed) * receives)
            .transpose(1, 2)
            .flatten(0, 1)
        )

    return op


# A hop: `op(nodes, *weights)`, where the weights are a score weight and a projection for each group.


def _update(attend: Op, linear: Linear, nodes: Tensor, score: Tensor, proj: Tensor) -> Tensor:
    scores = F.linear(nodes, score.flatten(0, 1)).unflatten(-1, (-1, 2)).permute(3, 0, 2, 1)[:, :, None]
    return nodes + linear(attend(scores[0], scores[1], nodes[:, None])[:, 0], proj).relu()


def _padded_hop(attention: Any, edges: Tensor, groups: Groups, linear: Linear, update: Op = _update) -> Op:
    return partial(in_turn, [partial(update, attention(edges, group), linear) for group in groups])


def _compiled_hop(edges: Tensor, groups: Groups, linear: Linear) -> Op:
    return _padded_hop(dense_attention, edges, groups, linear, _compile(_update))


def _pyg_update(links: _Links, linear: Linear, rows: Tensor, score: Tensor, proj: Tensor) -> Tensor:
    from torch_geometric.utils import scatter, softmax

    alpha = softmax(links.scores(F.linear(rows, score.flatten(0, 1))), links.receiver, num_nodes=len(rows))
    messages = rows.index_select(0, links.sender) * alpha[:, None]
    return rows + linear(scatter(messages, links.receiver, dim_size=len(rows)), proj).relu()


def _sparse_update(links: _Links, linear: Linear, rows: Tensor, score: Tensor, proj: Tensor) -> Tensor:
    change = linear(links.aggregate(F.linear(rows, score.flatten(0, 1)), rows), proj).relu_()
    add = Tensor.index_add if torch.is_grad_enabled() else Tensor.index_add_
    return add(rows, 0, links.active, change)


def _packed_hop(update: Op, edges: Tensor, groups: Groups, linear: Linear) -> Op:
    """The rows that have edges are gathered once for the whole hop, and put back at its end."""
    kept = (edges.any(1) | edges.any(2)).flatten().nonzero()[:, 0]
    updates = [partial(update, _Links(edges, group, kept), linear) for group in groups]

    def op(nodes: Tensor, *weights: Tensor) -> Tensor:
        rows = nodes.flatten(0, 1)
        return rows.index_copy(0, kept, in_turn(updates, rows.index_select(0, kept), *weights)).view_as(nodes)

    return op


ATTENTION_BASELINES: dict[str, Callable[[Tensor, Sequence[int]], Op]] = {
    "dense": dense_attention,
    "compiled": compiled_attention,
    "sdpa": sdpa_attention,
    "flex": flex_attention,
    "sparse": sparse_attention,
}
EDGE_LIST_BASELINES: dict[str, Callable[[Tensor, Any], Op]] = {
    "scatter": lambda edges, _: partial(_scatter, *edge_list(edges)),
    "compiled": lambda edges, _: partial(_compile(_scatter), *edge_list(edges)),
    "sdpa": _masked_sdpa,
}
HOP_BASELINES: dict[str, Callable[[Tensor, Groups, Linear], Op]] = {
    "dense": partial(_padded_hop, dense_attention),
    "compiled": _compiled_hop,
    "sdpa": partial(_padded_hop, sdpa_attention),
    "flex": partial(_padded_hop, flex_attention),
    "pyg": partial(_packed_hop, _pyg_update),
    "sparse": partial(_packed_hop, _sparse_update),
}
COMPILED = ("compiled", "flex")
