"""The reasoning chain: the likeliest walk along the attention, from an entity of the question."""

from collections.abc import Sequence

import torch
from torch import Tensor

from amgn.data.answers import occurrences
from amgn.data.nodes import Nodes
from amgn.nn.output import Attention
from amgn.prediction import Step

_GROUPS = ("ee", "es", "ss")


def starts(question: str, nodes: Nodes) -> Tensor:
    """(N,) bool: the entities that the question names or, failing that, all of them."""
    named = [any(whole for _, _, whole, _ in occurrences(e["text"], question)) for e in nodes.entities]
    return torch.tensor([flag or not any(named) for flag in named] + [False] * len(nodes.sentences))


def moves(attention: Sequence[Attention]) -> list[Tensor]:
    """The first hop's (N, N) weights for each of ee, es and ss that the model has."""
    first = {layer.group: layer.weights for layer in attention if layer.hop == 0}
    return [first[group] for group in _GROUPS if group in first]


def walk(start: Tensor, steps: Sequence[Tensor]) -> list[tuple[int, float | None]]:
    """The nodes whose weights have the largest product, each with the weight that led to it.

    `start` is (N,) bool, and [i, j] of each (N, N) step is the attention that i pays to j. A step that
    no walk can take is left out.
    """
    score, taken = start.double(), []
    for weights in steps:
        reach, came_from = (score[:, None] * weights).max(0)
        if reach.any():
            score = reach
            taken.append((weights, came_from))
    if not taken:
        return []
    node = int(score.argmax())
    path: list[tuple[int, float | None]] = []
    for weights, came_from in reversed(taken):
        before = int(came_from[node])
        path.append((node, float(weights[before, node])))
        node = before
    return [(node, None), *reversed(path)]


def trace(question: str, nodes: Nodes, attention: Sequence[Attention]) -> tuple[Step, ...]:
    places, entities = nodes.entities + nodes.sentences, len(nodes.entities)
    return tuple(
        Step(**places[node], kind="entity" if node < entities else "sentence", weight=weight)
        for node, weight in walk(starts(question, nodes), moves(attention))
    )
