"""Walks along a graph's weights, as a reasoning chain and on heat maps."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from amgn.explain.explanation import HeatMap, sentence_labels
from amgn.features.nodes import Nodes
from amgn.prediction import Step

Path = list[tuple[int, float | None]]

_SHOWN_ENTITIES = 14  # A heat map of all 80 could not be read.


def walk(start: Tensor, steps: Sequence[Tensor]) -> Path:
    """The nodes whose weights have the largest product, each with the weight that led to it.

    `start` is (N,) bool, and [i, j] of each (N, N) step is the weight from i to j. A step that no
    walk can take is left out.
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
    path: Path = []
    for weights, came_from in reversed(taken):
        before = int(came_from[node])
        path.append((node, float(weights[before, node])))
        node = before
    return [(node, None), *reversed(path)]


def steps_along(nodes: Nodes, path: Path) -> tuple[Step, ...]:
    spans, entities = nodes.entities + nodes.sentences, len(nodes.entities)
    return tuple(
        Step(**spans[node], kind="entity" if node < entities else "sentence", weight=weight)
        for node, weight in path
    )


def shown_entities(merit: Sequence[float], visited: Sequence[int]) -> tuple[list[int], str]:
    """The entities that a heat map has room for, the chain's first, and what to call them."""
    best = sorted(range(len(merit)), key=lambda n: (n not in visited, -merit[n]))[:_SHOWN_ENTITIES]
    return sorted(best), "entities" if len(best) == len(merit) else f"{len(best)} of {len(merit)} entities"


def node_map(
    nodes: Nodes,
    hop: int,
    caption: str,
    weights: Tensor,
    rows: Sequence[int],
    columns: Sequence[int],
    visited: Sequence[int],
) -> HeatMap:
    """Some rows and columns of (N, N) weights, with the steps between `visited` nodes marked."""
    labels, spans = sentence_labels(nodes.sentence_keys()), nodes.entities + nodes.sentences

    def name(node: int) -> str:
        label = labels[spans[node]["paragraph"], spans[node]["sentence"]]
        return f"{label} {spans[node]['text']}" if node < len(nodes.entities) else label

    return HeatMap(
        f"Hop {hop + 1}",
        caption,
        list(map(name, rows)),
        list(map(name, columns)),
        weights[list(rows)][:, list(columns)].tolist(),
        {(rows.index(i), columns.index(j)) for i, j in pairwise(visited) if i in rows and j in columns},
    )
