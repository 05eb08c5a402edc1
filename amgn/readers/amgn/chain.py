"""AMGN's explanation: the likeliest walk along the attention from an entity of the question, and its maps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from amgn.explain.explanation import Explanation, HeatMap
from amgn.explain.walks import node_map, shown_entities, steps_along, walk
from amgn.features.nodes import Nodes
from amgn.graph.schema import Schema
from amgn.prediction import Prediction, Quote, Step
from amgn.readers.amgn.reasoning import Attention
from amgn.readers.decoding import sentence_probabilities

_PLURALS = {"entity": "entities", "sentence": "sentences", "paragraph": "paragraphs"}
_NOTE = (
    "The likeliest walk along the graph's attention. Each arrow gives the weight that one node puts on the "
    "next. It shows where the graph looks, which need not be why the model answers as it does."
)


@dataclass(frozen=True)
class GraphExplanation(Explanation):
    nodes: Nodes = field(kw_only=True)
    schema: Schema = field(kw_only=True)
    find_attention: Callable[[], Sequence[Attention]] = field(kw_only=True)

    @property
    def attention(self) -> Sequence[Attention]:
        """Each update's weights over this question's nodes. They are computed when first asked for."""
        return self.find_attention()


def starts(nodes: Nodes) -> Tensor:
    """Where a chain may start, as (N,) bool: the entities that the question names or, failing that, all."""
    named = nodes.asked()
    others = len(nodes.kinds) - len(named)
    return torch.tensor([flag or not any(named) for flag in named] + [False] * others)


def chain_layers(schema: Schema, attention: Sequence[Attention]) -> list[Attention]:
    """The first hop's first update of each group, ordered by the kinds that they link: ee, es, ss, and on."""
    first = {layer.group: layer for layer in reversed(attention) if layer.hop == 0}
    rank = list(schema.kinds).index

    def level(group: str) -> tuple[int, int]:
        relations = map(schema.relations.__getitem__, schema.groups[group].relations)
        ranks = [rank(kind) for relation in relations for kind in (relation.receiver, relation.sender)]
        return min(ranks), max(ranks)

    return [first[group] for group in sorted(filter(first.__contains__, schema.groups), key=level)]


def moves(nodes: Nodes, layers: Sequence[Attention]) -> list[Tensor]:
    """Each layer's (N, N) weights for a walk, which keeps to the nodes that can be quoted."""
    quotable = torch.tensor([place is not None for place in nodes.places])
    return [layer.weights * quotable for layer in layers]


def _panels(schema: Schema, group: str) -> dict[tuple[str, str, str], list[int]]:
    """A group's relations by the kinds of their rows and columns. Each directed one stands alone."""
    panels: dict[tuple[str, str, str], list[int]] = {}
    for index, name in enumerate(schema.groups[group].relations):
        relation = schema.relations[name]
        rows, columns = relation.receiver, relation.sender
        keys = [(rows, columns, name)] if relation.directed else [(rows, columns, ""), (columns, rows, "")]
        for key in dict.fromkeys(keys):
            panels.setdefault(key, []).append(index)
    return panels


def _heat_maps(nodes: Nodes, schema: Schema, layer: Attention, walked: Sequence[int]) -> Iterator[HeatMap]:
    shown = {kind: list(range(block.start, block.stop)) for kind, block in nodes.blocks.items()}
    called = {kind: _PLURALS.get(kind, f"{kind} nodes") for kind in shown}
    merit = (layer.weights.sum(0) + layer.weights.sum(1))[nodes.blocks["entity"]]
    shown["entity"], called["entity"] = shown_entities(merit.tolist(), walked)
    for (rows, columns, _), indices in _panels(schema, layer.group).items():
        names = ", ".join(schema.groups[layer.group].relations[index] for index in indices)
        senders = "each other" if rows == columns else called[columns]
        caption = f"{layer.group.upper()}: {called[rows]} attend to {senders} ({names})"
        weights = layer.by_relation[indices].sum(0)
        yield node_map(nodes, layer.hop, caption, weights, shown[rows], shown[columns], walked)


def explain(
    nodes: Nodes,
    schema: Schema,
    prediction: Prediction,
    support: Tensor,
    attention: Callable[[], Sequence[Attention]],
) -> Explanation:
    """Put off everything that needs the graph's weights until a chain or a page is asked for.

    Args:
        nodes: The question's nodes, of all the schema's kinds.
        schema: The reader's.
        prediction: Without a chain.
        support: The (S,) logits of the sentences, with any padding.
        attention: Computes each update's weights over these nodes.

    Returns:
        A `GraphExplanation`.
    """
    attention = cache(attention)

    @cache
    def walked() -> tuple[tuple[Step, ...], list[tuple[Attention, tuple[int, int]]]]:
        """The chain, and the layer and the link of each of its steps."""
        layers = chain_layers(schema, attention())
        path, taken = walk(starts(nodes), moves(nodes, layers))
        links = list(zip((layers[step] for step in taken), pairwise(n for n, _ in path), strict=True))
        names = [
            schema.groups[layer.group].relations[int(layer.by_relation[:, i, j].argmax())]
            for layer, (i, j) in links
        ]
        steps = zip(steps_along(nodes, path), [None, *names], strict=False)
        return tuple(replace(step, relation=name) for step, name in steps), links

    def heat_maps() -> Iterator[HeatMap]:
        for layer in attention():
            link = next((link for own, link in walked()[1] if own is layer), ())
            yield from _heat_maps(nodes, schema, layer, link)

    return GraphExplanation(
        nodes.example,
        prediction,
        sentence_probabilities(nodes, support),
        [Quote(**entity) for entity in nodes.entities],
        _NOTE,
        heat_maps,
        lambda: walked()[0],
        nodes=nodes,
        schema=schema,
        find_attention=attention,
    )
