"""Reductions that ignore padding."""

import torch
from torch import Tensor


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Softmax over the last axis where `mask` holds, (..., L) -> (..., L). An empty row gives zeros."""
    return torch.where(mask, scores, torch.finfo(scores.dtype).min).softmax(-1) * mask


def masked_max(states: Tensor, mask: Tensor) -> Tensor:
    """(B, L, D) and (B, L) -> (B, D). An empty row gives zeros."""
    best = torch.where(mask[..., None], states, torch.finfo(states.dtype).min).amax(1)
    return torch.where(mask.any(1, keepdim=True), best, 0)


def masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """(B, L, D) and (B, N, L) bool -> (B, N, D). An empty row gives zeros."""
    return (mask / mask.sum(-1, keepdim=True).clamp(min=1)).to(states.dtype) @ states


def mask_logits(mask: Tensor, logits: Tensor) -> Tensor:
    """Float32 logits of the same shape, the lowest float outside `mask`."""
    return torch.where(mask, logits.float(), torch.finfo(torch.float32).min)
