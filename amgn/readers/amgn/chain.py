"""AMGN's explanation: the likeliest walk along the attention from an entity of the question, and its maps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from amgn.explain.explanation import Explanation, HeatMap
from amgn.explain.walks import node_map, shown_entities, steps_along, walk
from amgn.features.nodes import Nodes
from amgn.prediction import Prediction, Quote
from amgn.readers.amgn.reasoning import Attention

_PANELS = {
    "ee": [("entities", "entities")],
    "es": [("entities", "sentences"), ("sentences", "entities")],
    "ss": [("sentences", "sentences")],
}
_NOTE = (
    "The likeliest walk along the graph's attention. Each arrow gives the weight that one node puts on the "
    "next. It shows where the graph looks, which need not be why the model answers as it does."
)


@dataclass(frozen=True)
class GraphExplanation(Explanation):
    nodes: Nodes = field(kw_only=True)
    attention: Sequence[Attention] = field(kw_only=True)  # Over the entity nodes, then the sentence nodes.


def starts(nodes: Nodes) -> Tensor:
    """(N,) bool: the entities that the question names or, failing that, all of them."""
    named = nodes.asked()
    return torch.tensor([flag or not any(named) for flag in named] + [False] * len(nodes.sentences))


def moves(attention: Sequence[Attention]) -> list[Tensor]:
    """The first hop's (N, N) weights for each of ee, es and ss that the model has."""
    first = {layer.group: layer.weights for layer in attention if layer.hop == 0}
    return [first[group] for group in _PANELS if group in first]


def explain(
    nodes: Nodes, prediction: Prediction, support: Tensor, attention: Sequence[Attention]
) -> Explanation:
    """`support` is the (S,) logits, with any padding."""
    path = walk(starts(nodes), moves(attention))
    visited, count = [node for node, _ in path], len(nodes.entities)

    def heat_maps() -> Iterator[HeatMap]:
        aggregated = [sum(float(layer.weights[:, n].sum()) for layer in attention) for n in range(count)]
        entities, name = shown_entities(aggregated, visited)
        shown = {"entities": entities, "sentences": list(range(count, count + len(nodes.sentences)))}
        for layer in attention:
            for rows, columns in _PANELS[layer.group]:
                caption = f"{layer.group.upper()}: {rows} attend to {columns}".replace("entities", name, 1)
                walked = [] if layer.hop else visited
                yield node_map(nodes, layer.hop, caption, layer.weights, shown[rows], shown[columns], walked)

    return GraphExplanation(
        nodes.example,
        replace(prediction, chain=steps_along(nodes, path)),
        dict(zip(nodes.sentence_keys(), support.sigmoid().tolist(), strict=False)),
        [Quote(**entity) for entity in nodes.entities],
        _NOTE,
        heat_maps,
        nodes=nodes,
        attention=attention,
    )
