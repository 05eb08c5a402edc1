"""Walks along a graph's weights, as a reasoning chain and on heat maps."""

from collections.abc import Container, Sequence
from itertools import pairwise

from torch import Tensor

from amgn.explain.explanation import HeatMap, sentence_labels
from amgn.features.nodes import Nodes
from amgn.prediction import Step

Path = list[tuple[int, float | None]]

_SHOWN_ENTITIES = 14  # A heat map of all 80 could not be read.


def walk(start: Tensor, steps: Sequence[Tensor]) -> tuple[Path, list[int]]:
    """The nodes whose weights have the largest product, each with the weight that led to it.

    Args:
        start: (N,) bool, the nodes at which a walk may start.
        steps: Each is (N, N), and [i, j] is the weight from i to j. One that no walk can take is left out.

    Returns:
        The path, and the indices of the steps that it took. Both are empty if no step can be taken.
    """
    score, taken = start.double(), []
    for step, weights in enumerate(steps):
        reach, came_from = (score[:, None] * weights).max(0)
        if reach.any():
            score = reach
            taken.append((step, came_from))
    if not taken:
        return [], []
    node = int(score.argmax())
    path: Path = []
    for step, came_from in reversed(taken):
        before = int(came_from[node])
        path.append((node, float(steps[step][before, node])))
        node = before
    return [(node, None), *reversed(path)], [step for step, _ in taken]


def steps_along(nodes: Nodes, path: Path) -> tuple[Step, ...]:
    """The chain of a path, which must keep to nodes that have a place in the paragraphs."""
    return tuple(Step(**nodes.places[n] or {}, kind=nodes.kinds[n], weight=weight) for n, weight in path)


def shown_entities(merit: Sequence[float], visited: Container[int]) -> tuple[list[int], str]:
    """The entities that a heat map or a drawing has room for, the chain's first, and what to call them."""
    best = sorted(range(len(merit)), key=lambda n: (n not in visited, -merit[n]))[:_SHOWN_ENTITIES]
    return sorted(best), "entities" if len(best) == len(merit) else f"{len(best)} of {len(merit)} entities"


def node_map(
    nodes: Nodes,
    hop: int,
    caption: str,
    weights: Tensor,
    rows: Sequence[int],
    columns: Sequence[int],
    *walks: Sequence[int],
) -> HeatMap:
    """A heat map of the weights between some of a question's nodes.

    Args:
        nodes: Names the rows and columns.
        hop: Counted from 0. It decides the page's section.
        caption: Says what the weights are.
        weights: (N, N), from a row to a column.
        rows: The nodes that are shown as rows.
        columns: Those shown as columns.
        walks: Those whose steps are marked.

    Returns:
        The map.
    """
    labels = sentence_labels(nodes.sentence_keys())

    def name(node: int) -> str:
        if (place := nodes.places[node]) is None:
            return nodes.kinds[node]
        label = labels[place["paragraph"], place["sentence"]]
        return label if nodes.kinds[node] == "sentence" else f"{label} {place['text']}"

    steps = (step for visited in walks for step in pairwise(visited))
    return HeatMap(
        f"Hop {hop + 1}",
        caption,
        list(map(name, rows)),
        list(map(name, columns)),
        weights[list(rows)][:, list(columns)].tolist(),
        {(rows.index(i), columns.index(j)) for i, j in steps if i in rows and j in columns},
    )
