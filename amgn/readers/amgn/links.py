"""The links of one question's graph, with the attention that the first hop put on each."""

from collections.abc import Sequence
from typing import NamedTuple

from amgn.graph.schema import Schema
from amgn.readers.amgn.reasoning import Attention


class Link(NamedTuple):
    weight: float  # Of one node on another, summed over the group's relations.
    relation: str  # The one that carries most of it.
    layer: Attention  # The update that the weight is from.


Links = dict[tuple[int, int], Link]  # By the node that attends, then the node that it attends to.


def first_hop_links(schema: Schema, attention: Sequence[Attention]) -> Links:
    """Read the links off each group's first update.

    Args:
        schema: Names the groups' relations.
        attention: Each update's weights over one question's nodes, in the order that they ran.

    Returns:
        Every link that has any weight. Of several groups that link two nodes, the heaviest is kept.
    """
    links: Links = {}
    for layer in {layer.group: layer for layer in reversed(attention) if layer.hop == 0}.values():
        weights, names = layer.weights, schema.groups[layer.group].relations
        rows, columns = weights.nonzero(as_tuple=True)
        found = rows, columns, weights[rows, columns], layer.by_relation[:, rows, columns].argmax(0)
        for i, j, weight, relation in zip(*(part.tolist() for part in found), strict=True):
            if (i, j) not in links or weight > links[i, j].weight:
                links[i, j] = Link(weight, names[relation], layer)
    return links
