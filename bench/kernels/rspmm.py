"""What NBFNet's and ULTRA's kernel computes, in plain PyTorch, under the name that their layer imports."""

import torch
from torch import Tensor


def generalized_rspmm(
    edge_index: Tensor,
    edge_type: Tensor,
    edge_weight: Tensor,
    relation: Tensor,
    input: Tensor,
    sum: str,
    mul: str,
) -> Tensor:
    """Reduces into the first row of `edge_index`. Each of several equal extremes gets the whole gradient."""
    into, source = edge_index
    rows, kinds = input.index_select(0, source), relation.index_select(0, edge_type)
    messages = (rows * kinds if mul == "mul" else rows + kinds) * edge_weight[:, None]
    if sum == "add":
        return torch.zeros_like(input).index_add_(0, into, messages)
    fixed, worst = messages.detach(), torch.finfo(input.dtype).max * (-1 if sum == "max" else 1)
    best = torch.full_like(input, worst).scatter_reduce_(0, into[:, None].expand_as(fixed), fixed, f"a{sum}")
    return best.index_add(0, into, (messages - fixed) * (fixed == best[into]))
