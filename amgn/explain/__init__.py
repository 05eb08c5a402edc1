"""Showing how an answer was reached."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from amgn.data.example import Example
from amgn.data.nodes import Nodes
from amgn.prediction import Prediction

if TYPE_CHECKING:
    from amgn.nn.output import Attention


@dataclass(frozen=True)
class Explanation:
    example: Example
    prediction: Prediction
    nodes: Nodes
    support: Sequence[float]  # A probability for each sentence node.
    attention: Sequence["Attention"]  # Over the entity nodes, then the sentence nodes.
