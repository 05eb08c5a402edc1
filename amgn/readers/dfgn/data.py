"""DFGN's entity graph, and the ways through it: the masks' labels, and the chain."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from amgn.explain.walks import Path, walk
from amgn.features.features import Features
from amgn.features.nodes import Nodes

# Entities of one sentence, mentions of one name, and a title's with the rest of its paragraph.
LINKS = ("same_sentence", "same_mention", "title_entity")


@dataclass
class EntityFeatures(Features):
    asked: list[int] = field(default_factory=list)  # The entities that the question names.


def entity_features(nodes: Nodes) -> EntityFeatures:
    """The features of `nodes`, with what the first soft mask should pick."""
    return EntityFeatures(**vars(nodes.features), asked=np.flatnonzero(nodes.asked()).tolist())


def breadth_first(asked: Tensor, edges: Tensor, hops: int) -> Tensor:
    """The soft masks' labels: the asked entities, then their neighbours, and so on.

    Args:
        asked: (B, E) bool.
        edges: (B, E, E).
        hops: How many masks there are.

    Returns:
        (B, hops, E) bool.
    """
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
    if not count:
        return []
    return walk(torch.ones(count, dtype=torch.bool), list(flows[:, :count, :count] * onward))[0]
