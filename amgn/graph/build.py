"""The relation bitmask over a question's nodes."""

from collections.abc import Iterable
from itertools import accumulate, pairwise, starmap

import numpy as np

from amgn.errors import UserError
from amgn.graph.nodes import QuestionNodes
from amgn.graph.schema import Schema


def blocks(counts: Iterable[int]) -> list[slice]:
    """Where each kind of node lies when so many of each stand end to end."""
    return list(starmap(slice, pairwise(accumulate(counts, initial=0))))


def build_edges(nodes: QuestionNodes, schema: Schema) -> np.ndarray:
    """Run each relation of `schema` on one question's nodes.

    Args:
        nodes: Has the nodes of every kind in the schema. They are numbered kind by kind, in its order.
        schema: Gives each relation its plane and bit.

    Returns:
        (planes, N, N) uint8, without self loops. A bit of [p, i, j] means that node i receives from node j.
    """
    counts = [len(nodes[kind]) for kind in schema.kinds]
    at, total = dict(zip(schema.kinds, blocks(counts), strict=True)), sum(counts)
    edges = np.zeros((len(schema.planes), total, total), dtype=np.uint8)
    if not schema.has_edges:
        return edges
    for plane, names in zip(edges, schema.planes, strict=True):
        for bit, name in enumerate(names):
            relation = schema.relations[name]
            block = plane[at[relation.receiver], at[relation.sender]]
            if not block.size:
                continue
            linked = np.asarray(relation.links(nodes))
            if linked.shape != block.shape or linked.dtype != bool:
                raise UserError(
                    f"the relation {name!r} must return {block.shape} booleans, one for each "
                    f"{relation.receiver} and {relation.sender}, got {linked.shape} {linked.dtype}"
                )
            bits = linked.astype(np.uint8) << bit
            block |= bits
            if not relation.directed:
                plane[at[relation.sender], at[relation.receiver]] |= bits.T
        np.fill_diagonal(plane, 0)
    return edges
