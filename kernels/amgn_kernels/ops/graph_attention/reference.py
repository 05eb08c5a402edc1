"""`graph_attention` in plain PyTorch: the oracle for the other backends, and the last fallback."""

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.ops.dropout import drop_threshold, keep_scale, kept_links
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands


def with_self_loops(edge_index: Tensor, loops: int) -> Tensor:
    """(2, E) -> (2, E + loops)."""
    nodes = torch.arange(loops, dtype=edge_index.dtype, device=edge_index.device)
    return torch.cat([edge_index, nodes.expand(2, -1)], 1)


def drop_weights(weights: Tensor, seed: Tensor | None, dropout: float) -> Tensor:
    """(edges, heads) weights after the dropout that every backend draws from this seed."""
    if seed is None:
        return weights
    edge, head = (torch.arange(size, device=seed.device) for size in weights.shape)
    return weights * kept_links(seed, head, edge[:, None], drop_threshold(dropout)) * keep_scale(dropout)


def _gather(
    nodes: Tensor, index: Tensor, term: Tensor | None, operands: Operands, dtype: torch.dtype
) -> Tensor:
    """Each edge's row of `nodes`, plus its term."""
    rows = nodes.to(dtype).index_select(0, index)
    if term is None:
        return rows
    if operands.edge_attr is not None:
        return rows + operands.edge_attr.to(dtype) @ term.to(dtype)
    return rows + (term if operands.edge_type is None else term.to(dtype).index_select(0, operands.edge_type))


def _scores(
    operands: Operands, owner: Tensor, other: Tensor, options: GraphOptions, dtype: torch.dtype
) -> Tensor:
    query = _gather(operands.query, owner, None, operands, dtype).unflatten(1, (options.heads, -1))
    key = _gather(operands.key, other, operands.edge_key, operands, dtype).unflatten(1, (options.heads, -1))
    bias = 0 if operands.edge_bias is None else operands.edge_bias
    weight = operands.score_weight
    if options.score == "additive":
        if weight is not None:
            weight = weight.reshape(2, options.heads, -1)
            query, key = query * weight[0], key * weight[1]
        return F.leaky_relu(query.sum(2) + key.sum(2) + bias, options.slope)
    if weight is None:
        return (query * key).sum(2) * options.scale + bias
    products = weight.reshape(options.heads, -1) * F.leaky_relu(query + key, options.slope)
    return products.sum(2) * options.scale + bias


def graph_attention(
    operands: Operands, ends: Tensor, loops: int, options: GraphOptions
) -> tuple[Tensor, Tensor]:
    """The result and the weights, for (2, edges) `ends` whose last `loops` are the added self loops."""
    dtype = torch.promote_types(operands.value.dtype, torch.float32)
    sender, receiver = ends.long()
    owner, other = (sender, receiver) if options.by_sender else (receiver, sender)
    scores = _scores(operands, owner, other, options, dtype).to(dtype)
    if options.self_loops == "replace":
        given = torch.arange(ends.shape[1], device=ends.device) < ends.shape[1] - loops
        scores = scores.masked_fill((given & (sender == receiver))[:, None], -torch.inf)

    per_owner = scores.new_zeros(operands.query.shape[0], options.heads)
    lowest = per_owner + torch.finfo(dtype).min
    largest = lowest.scatter_reduce(0, owner[:, None].expand_as(scores), scores.detach(), "amax")
    powers = (scores - largest.index_select(0, owner)).exp()
    totals = per_owner.index_add(0, owner, powers)
    weights = powers / torch.where(totals == 0, 1, totals).index_select(0, owner)

    scaled = drop_weights(weights, operands.seed, options.dropout)
    if operands.edge_scale is not None:
        scaled = scaled * operands.edge_scale.to(dtype)
    values = _gather(operands.value, sender, operands.edge_value, operands, dtype)
    messages = (values.unflatten(1, (options.heads, -1)) * scaled[..., None]).flatten(1).to(dtype)
    receivers = (operands.key if options.by_sender else operands.query).shape[0]
    out = messages.new_zeros(receivers, messages.shape[1]).index_add(0, receiver, messages)
    return out.to(operands.value.dtype), weights
