"""Platt scaling, which turns a model's own probability of an answer into the chance that it is right."""

from collections.abc import Sequence

import torch
from torch.nn import functional as F

from amgn.config import Curve

_EPSILON = 1e-6
_PRIOR = 0.25  # The precision of a Gaussian prior around no change. It keeps a fit to few answers finite.


def _logits(probabilities: Sequence[float]) -> torch.Tensor:
    return torch.tensor(probabilities, dtype=torch.float64).logit(_EPSILON)


def calibrated(probability: float, curve: Curve | None) -> float:
    """sigmoid(slope * logit(probability) + bias), or the same probability if there is no curve."""
    return float((curve.slope * _logits([probability]) + curve.bias).sigmoid()) if curve else probability


@torch.enable_grad()
def fit_curve(probabilities: Sequence[float], right: Sequence[bool]) -> Curve:
    """The likeliest rising curve, given the probabilities of some answers and whether each was right."""
    logits, targets = _logits(probabilities), torch.tensor(right, dtype=torch.float64)
    weights = torch.zeros(2, dtype=torch.float64, requires_grad=True)  # The slope's log, and the bias.
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def nll() -> torch.Tensor:
        optimizer.zero_grad()
        scaled = weights[0].exp() * logits + weights[1]
        loss = F.binary_cross_entropy_with_logits(scaled, targets, reduction="sum")
        loss = (loss + _PRIOR / 2 * weights.square().sum()) / len(targets)
        loss.backward()
        return loss

    optimizer.step(nll)
    return Curve(slope=weights[0].exp().item(), bias=weights[1].item())
