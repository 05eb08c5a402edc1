"""AMGN's explanation: the chain through its cited sentences, the graph that it lies on, and the heat maps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

from torch import Tensor

from amgn.explain.explanation import Explanation, Graph, HeatMap
from amgn.explain.walks import node_map, shown_entities
from amgn.features.nodes import Nodes
from amgn.graph.schema import Schema
from amgn.prediction import Prediction, Quote, Step
from amgn.readers.amgn.reasoning import Attention
from amgn.readers.amgn.search import Links, Walk, find_walks, first_hop_links
from amgn.readers.decoding import sentence_probabilities

_PLURALS = {"entity": "entities", "sentence": "sentences", "paragraph": "paragraphs"}
_NOTE = (
    "The cited sentences, joined along the graph's links after the model had answered. Each link has the "
    "attention that the first hop put on it, two in a row have their product, and the answer has its "
    "confidence. The chain shows how the evidence connects, "
    "which need not be why the model answers as it does."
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


def chain_steps(
    nodes: Nodes, links: Links, walks: Sequence[Walk], prediction: Prediction
) -> tuple[Step, ...]:
    """The walks as quotes, and then the answer if there is a chain and the answer has a place."""
    steps = []
    for walk in walks:
        for node, (weight, relation) in zip(
            walk.steps, [(None, None), *walk.strides(links).values()], strict=True
        ):
            steps.append(
                Step(**nodes.places[node] or {}, kind=nodes.kinds[node], weight=weight, relation=relation)
            )
    if steps and prediction.source:
        steps.append(Step(**vars(prediction.source), kind="answer", weight=prediction.confidence))
    return tuple(steps)


def _graph(nodes: Nodes, links: Links, walks: Sequence[Walk]) -> Graph:
    """All the sentences and paragraphs, and the other nodes that best show how the paragraphs are joined."""
    places = {n: Quote(**place) for n, place in enumerate(nodes.places) if place}
    strides = {pair: stride for walk in walks for pair, stride in walk.strides(links).items()}
    links = {(i, j): link for (i, j), link in links.items() if i in places and j in places}
    joining = {n for i, j in links if places[i].paragraph != places[j].paragraph for n in (i, j)}
    asked = {n for n, named in enumerate(nodes.asked()) if named}
    visited = {n for walk in walks for n in walk.steps}
    small = [n for n in places if nodes.kinds[n] not in ("sentence", "paragraph")]
    merit = [2.0 * (n in joining) + (n in asked) for n in small]
    kept, _ = shown_entities(merit, {at for at, n in enumerate(small) if n in visited})
    shown = (places.keys() - small) | {small[at] for at in kept}
    return Graph(
        {n: (nodes.kinds[n], places[n]) for n in sorted(shown)},
        {pair: (link.weight, link.relation) for pair, link in links.items() if shown.issuperset(pair)}
        | strides,
        [walk.steps for walk in walks],
        len(nodes.kinds),
    )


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


def _heat_maps(nodes: Nodes, schema: Schema, layer: Attention, walked: Links) -> Iterator[HeatMap]:
    """One update's maps. `walked` are the chain's links that have their weights from it."""
    shown = {kind: list(range(block.start, block.stop)) for kind, block in nodes.blocks.items()}
    called = {kind: _PLURALS.get(kind, f"{kind} nodes") for kind in shown}
    merit = (layer.weights.sum(0) + layer.weights.sum(1))[nodes.blocks["entity"]]
    shown["entity"], called["entity"] = shown_entities(merit.tolist(), {n for pair in walked for n in pair})
    for (rows, columns, _), indices in _panels(schema, layer.group).items():
        names = [schema.groups[layer.group].relations[index] for index in indices]
        senders = "each other" if rows == columns else called[columns]
        caption = f"{layer.group.upper()}: {called[rows]} attend to {senders} ({', '.join(names)})"
        weights = layer.by_relation[indices].sum(0)
        pairs = [pair for pair, link in walked.items() if link.relation in names]
        yield node_map(nodes, layer.hop, caption, weights, shown[rows], shown[columns], *pairs)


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
    def found() -> tuple[Links, list[Walk]]:
        links = first_hop_links(schema, attention())
        return links, find_walks(nodes, links, prediction) if attention() else []

    def heat_maps() -> Iterator[HeatMap]:
        links, walks = found()
        walked = {pair: links[pair] for walk in walks for pair in pairwise(walk.nodes)}
        for layer in attention():
            own = {pair: link for pair, link in walked.items() if link.layer is layer}
            yield from _heat_maps(nodes, schema, layer, own)

    return GraphExplanation(
        nodes.example,
        prediction,
        sentence_probabilities(nodes, support),
        [Quote(**entity) for entity in nodes.entities],
        _NOTE,
        heat_maps,
        lambda: chain_steps(nodes, *found(), prediction),
        lambda: _graph(nodes, *found()) if attention() else None,
        nodes=nodes,
        schema=schema,
        find_attention=attention,
    )
