"""An update in plain PyTorch: the oracle for the other backends, and the last fallback."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.ops.relation_attention.reference import attention_weights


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
