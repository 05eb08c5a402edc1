"""The scorer: how good each route's answer is likely to be, from how the route went."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn.data.metrics import answer_score
from amgn.features.features import ANSWER_TYPES
from amgn.nn.trainable import Trainable
from amgn.readers.decomprc.plans import LOGICAL, is_polar
from amgn.readers.decomprc.pointers import ROUTES
from amgn.readers.decomprc.routes import Outcome

FEATURES = len(ROUTES) + 11
_HIDDEN = 8


@dataclass
class RouteRow:
    features: list[int]  # Each from 0 to 100.
    f1: int = 0  # Of the route's answer, in percent.


class RouteBatch(NamedTuple):
    features: Tensor  # (B, FEATURES)
    f1: Tensor  # (B,)


def _on_log_scale(probability: float) -> float:
    return 1 + math.log(max(probability, 1e-4)) / -math.log(1e-4)


def describe(question: str, route: str, prior: float, outcomes: Mapping[str, Outcome]) -> RouteRow:
    """`prior` is the probability that the question has this route's form."""
    answer, steps, operation = outcomes[route]
    others = [outcome.answer for name, outcome in outcomes.items() if name != route]
    features = [
        *(route == name for name in ROUTES),
        prior,
        answer.confidence,
        _on_log_scale(answer.confidence),
        _on_log_scale(min(step.weight or 0.0 for step in steps)),
        max((answer_score(answer.text, other.text).f1 for other in others), default=0.0),
        max((other.confidence for other in others), default=0.0),
        answer.source is not None and answer_score(answer.text, question).prec == 1,
        route == "bridge" and answer_score(answer.text, steps[0].text).f1,
        (answer.text in ANSWER_TYPES[1:]) == is_polar(question),
        operation in LOGICAL,
        operation == "intersection",
    ]
    return RouteRow([round(100 * value) for value in features])


def collate_routes(rows: Sequence[RouteRow], device: torch.device) -> RouteBatch:
    """Stack the scorer's rows into a batch."""
    features, f1 = [row.features for row in rows], [row.f1 for row in rows]
    return RouteBatch(torch.tensor(features, device=device), torch.tensor(f1, device=device))


class Scorer(Trainable):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(FEATURES, 1)
        self.mixed = nn.Sequential(nn.Linear(FEATURES, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 1, bias=False))

    def pretrained(self) -> list[nn.Module]:
        return []

    def forward(self, batch: RouteBatch) -> Tensor:
        """Score B routes by the float32 logit of each one's expected F1, (B,)."""
        features = (batch.features / 50 - 1).to(self.linear.weight.dtype)
        return (self.linear(features) + self.mixed(features))[:, 0].float()

    def loss(self, output: Tensor, batch: RouteBatch) -> Tensor:
        """Each route's cross-entropy against its answer's F1, (B,)."""
        return F.binary_cross_entropy_with_logits(output, batch.f1 / 100, reduction="none")
