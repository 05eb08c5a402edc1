"""DFGN's entity graph, and the ways through it: the masks' labels, and the chain."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from amgn.config import GraphConfig
from amgn.explain.walks import Path, walk
from amgn.features.features import Features
from amgn.features.nodes import Nodes
from amgn.graph.relations import Relation

_SHARED_LINKS = 1 << Relation.SAME_SENTENCE | 1 << Relation.SAME_MENTION


@dataclass
class EntityFeatures(Features):
    """Its edges are of one relation, and between entities only."""

    asked: list[int] = field(default_factory=list)  # The entities that the question names.


def entity_features(nodes: Nodes, graph: GraphConfig) -> EntityFeatures:
    """Link entities of one sentence, mentions of one name, and a title's to the rest of its paragraph."""
    features, count = nodes.features, len(nodes.entities)
    links = np.zeros((graph.max_nodes, graph.max_nodes), dtype=bool)
    links.flat[features.edge_cells] = [bits & _SHARED_LINKS for bits in features.edge_bits]

    paragraph = np.array([entity["paragraph"] for entity in nodes.entities])
    central = np.array([entity["start"] < len(entity["title"]) for entity in nodes.entities], dtype=bool)
    links[:count, :count] |= (central[:, None] | central) & (paragraph[:, None] == paragraph)
    np.fill_diagonal(links, False)

    cells = np.flatnonzero(links).tolist()
    asked = np.flatnonzero(nodes.asked()).tolist()
    return EntityFeatures(
        **vars(features) | {"edge_cells": cells, "edge_bits": [1] * len(cells)}, asked=asked
    )


def breadth_first(asked: Tensor, edges: Tensor, hops: int) -> Tensor:
    """(B, E) bool and (B, E, E) -> (B, hops, E) bool: the asked entities, their neighbours, and so on."""
    masks = [asked]
    for _ in range(hops - 1):
        masks.append((masks[-1][:, None] & edges.bool()).any(-1))
    return torch.stack(masks, 1)


def strongest_path(nodes: Nodes, flows: Tensor) -> Path:
    """Along (hops, E, E) flows, never to an entity of the question or a name's repeat in a paragraph."""
    names = [(entity["paragraph"], entity["text"]) for entity in nodes.entities]
    asked, count = nodes.asked(), len(names)
    onward = torch.tensor(
        [[a != b and not named for b, named in zip(names, asked, strict=True)] for a in names]
    )
    return walk(torch.ones(count, dtype=torch.bool), list(flows[:, :count, :count] * onward)) if count else []
