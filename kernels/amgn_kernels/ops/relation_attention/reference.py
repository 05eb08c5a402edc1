"""`relation_attention` in plain PyTorch: the oracle for the other backends, and the last fallback."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.ops.bitmask import unpack_edges
from amgn_kernels.ops.dropout import kept_links
from amgn_kernels.ops.relation_attention.arguments import Options


def dropout_mask(seed: Tensor, shape: Sequence[int], threshold: int) -> Tensor:
    """(B, H, R, N, N) bool: the links that are kept. Every backend draws this same mask."""
    graphs, heads, relations, nodes, _ = shape
    node = torch.arange(nodes, device=seed.device)
    link = ((node[:, None] << 16) + node) * 8 + torch.arange(relations, device=seed.device)[:, None, None]
    plane = torch.arange(graphs * heads, device=seed.device).view(graphs, heads, 1, 1, 1)
    return kept_links(seed, plane, link, threshold)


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
