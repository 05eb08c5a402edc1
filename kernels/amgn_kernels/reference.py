"""The ops in plain PyTorch: the oracle for the other backends, and the last fallback."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.edges import unpack_edges
from amgn_kernels.options import Options

_WORD = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A 32-bit hash, held in int64."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def dropout_mask(seed: Tensor, shape: Sequence[int], threshold: int) -> Tensor:
    """(B, H, R, N, N) bool: the links that are kept. Every backend draws this same mask."""
    graphs, heads, relations, nodes, _ = shape
    node = torch.arange(nodes, device=seed.device)
    link = ((node[:, None] << 16) + node) * 8 + torch.arange(relations, device=seed.device)[:, None, None]
    plane = torch.arange(graphs * heads, device=seed.device).view(graphs, heads, 1, 1, 1)
    return kept_links(seed, plane, link, threshold)


def kept_links(seed: Tensor, plane: Tensor, link: Tensor, threshold: int) -> Tensor:
    """Whether dropout keeps each numbered link of each numbered head. The two broadcast together."""
    stream = _mix((_mix(plane) + seed) & _WORD)
    return _mix(_mix(link & _WORD) ^ stream) >> 8 >= threshold


def attention_weights(
    receiver_score: Tensor, sender_score: Tensor, edges: Tensor, options: Options
) -> Tensor:
    """The softmax over the links, from (B, H, R, N) scores: (B, H, R, N, N), receiver then sender."""
    linked = unpack_edges(edges, options.relations)[:, None]
    scores = F.leaky_relu(receiver_score[..., :, None] + sender_score[..., None, :], options.slope)
    scores = torch.where(linked, scores, -torch.inf)
    if not scores.numel():
        return scores
    axes = (2, 3) if options.by_sender else (2, 4)
    has_links = linked.any(axes, keepdim=True)
    weights = (scores - torch.where(has_links, scores.detach().amax(axes, keepdim=True), 0)).exp()
    return weights / torch.where(has_links, weights.sum(axes, keepdim=True), 1)


def relation_attention(
    receiver_score: Tensor,
    sender_score: Tensor,
    values: Tensor,
    edges: Tensor,
    seed: Tensor | None,
    options: Options,
) -> Tensor:
    """The definition of `amgn_kernels.relation_attention`, with its shapes."""
    weights = attention_weights(receiver_score, sender_score, edges, options)
    if seed is not None:
        weights = weights * dropout_mask(seed, weights.shape, options.drop_threshold) * options.keep_scale
    weights, sends = weights.to(values.dtype), unpack_edges(edges, options.relations).any(2)[..., None]
    values = torch.where(sends[:, None] if values.ndim == 5 else sends.any(1, keepdim=True), values, 0)
    return (weights @ values).sum(2) if values.ndim == 5 else weights.sum(2) @ values


def node_scores(nodes: Tensor, score_weight: Tensor) -> tuple[Tensor, Tensor]:
    """(B, N, D) and (R, 2, D) -> receiver and sender scores, each (B, 1, R, N)."""
    receiver, sender = torch.einsum("bnd,rsd->sbrn", nodes, score_weight)[:, :, None]
    return receiver, sender


def aggregate(nodes: Tensor, edges: Tensor, score_weight: Tensor, options: Options) -> Tensor:
    """(B, N, D), (B, N, N), (R, 2, D) -> each node's weighted mean of its senders, (B, N, D)."""
    return attention_weights(*node_scores(nodes, score_weight), edges, options)[:, 0].sum(1) @ nodes


def group_update(
    nodes: Tensor,
    edges: Tensor,
    score_weight: Tensor,
    proj_weight: Tensor,
    options: Options,
    aggregate: Callable[[Tensor, Tensor, Tensor, Options], Tensor] = aggregate,
) -> Tensor:
    """The definition of `amgn_kernels.group_update`, with its shapes. `aggregate` is its attention."""
    linked = edges & sum(1 << bit for bit in options.relations) != 0
    receives, sends = linked.any(2)[..., None], linked.any(1)[..., None]
    # A zero weight would not stop a NaN, so rows with no edge are left out, and so are their gradients.
    aggregated = aggregate(torch.where(receives | sends, nodes, 0), edges, score_weight, options)
    return torch.where(receives, nodes + F.linear(aggregated, proj_weight).relu(), nodes)
