"""`graph_aggregate` in plain PyTorch: the oracle for the other backends, and the last fallback."""

import torch
from torch import Tensor

from amgn_kernels.ops.graph_aggregate.arguments import AggregateOptions, Operands


def graph_aggregate(
    operands: Operands, edge_index: Tensor, edge_type: Tensor | None, options: AggregateOptions
) -> Tensor:
    """(batch, receivers, width), in at least float32."""
    value, relation, weight = operands[:3]
    dtype = torch.promote_types(value.dtype, torch.float32)
    sender, receiver = (edge_index[end].long() for end in options.ends)
    messages = value.to(dtype).index_select(1, sender)
    if relation is not None and edge_type is not None:
        rows = relation.to(dtype).index_select(1, edge_type.long())
        messages = messages * rows if options.multiply else messages + rows
    if weight is not None:
        messages = messages * weight.to(dtype)[:, None]
    zeros = messages.new_zeros(value.shape[0], options.receivers, value.shape[2])

    def mean(terms: Tensor, counted: Tensor) -> Tensor:
        return zeros.index_add(1, receiver, terms) / zeros.index_add(1, receiver, counted).clamp(min=1)

    if options.reduce == "sum":
        return zeros.index_add(1, receiver, messages)
    if options.reduce == "mean":
        return mean(messages, torch.ones_like(messages))
    fixed, index = messages.detach(), receiver[:, None].expand_as(messages)
    best = zeros.scatter_reduce(1, index, fixed, f"a{options.reduce}", include_self=False)
    # These are zeros that carry the gradient. scatter_reduce's own would count `zeros` among the ties.
    wins = fixed == best.index_select(1, receiver)
    carriers = torch.where(wins & fixed.isfinite(), messages - fixed, 0)
    return best + mean(carriers, (wins & options.share_ties).to(dtype))
