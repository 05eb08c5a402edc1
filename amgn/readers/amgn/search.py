"""The search for AMGN's chain: the best way along the graph's links through the cited sentences."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, permutations
from typing import NamedTuple

from amgn.features.labels import occurrences
from amgn.features.nodes import Nodes
from amgn.features.question import Side, bears_on, compared, paragraph_named
from amgn.features.spans import TextSpan
from amgn.graph.schema import Schema
from amgn.prediction import Prediction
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


MAX_SENTENCES = 4
_CANDIDATES = 6  # Cited sentences. Every order of up to four of them is tried.
# A recipe may have two paragraphs cited where one would do. Below this, the second explains nothing.
_LEAST_PROBABILITY = 0.2


class Cost(NamedTuple):
    """What counts against a chain. A field matters only between chains that tie on those before it."""

    breaks: int = 0  # Places where no link leads on.
    unasked: int = 0  # Starts that are not at an entity of the question.
    vague: int = 0  # Mentions that name no cited paragraph's title.
    left_out: int = 0  # Cited sentences.
    brevity: int = 0  # Minus the words of the entities that it starts at, since a longer name says more.
    headings: int = 0  # Starts that stand in a title.
    detours: int = 0  # Paragraphs' openings that are passed through.
    links: int = 0
    nll: float = 0.0  # Of the links' attention.


def _total(costs: Sequence[Cost]) -> Cost:
    return Cost._make(map(sum, zip(*costs, strict=True)))


class Leg(NamedTuple):
    """The way to one sentence. Its nodes go on from the sentence before, or else start a new walk."""

    cost: Cost
    nodes: tuple[int, ...]
    starts: bool


class Walk(NamedTuple):
    """Nodes of which each is linked to the next."""

    nodes: tuple[int, ...]
    passed: frozenset[int]  # The openings among them, which are no steps of the chain.

    @property
    def steps(self) -> list[int]:
        """The nodes that the chain shows."""
        return [node for node in self.nodes if node not in self.passed]

    def strides(self, links: Links) -> dict[tuple[int, int], tuple[float, str]]:
        """The weight and the relation from each step to the next. Over an opening, two links count as one."""
        shown = [at for at, node in enumerate(self.nodes) if node not in self.passed]
        strides = {}
        for start, end in pairwise(shown):
            taken = [links[pair] for pair in pairwise(self.nodes[start : end + 1])]
            weight, relation = math.prod(t.weight for t in taken), " + ".join(t.relation for t in taken)
            strides[self.nodes[start], self.nodes[end]] = weight, relation
        return strides


class _Search:
    def __init__(self, nodes: Nodes, links: Links, prediction: Prediction) -> None:
        self._example, self._links, self._source = nodes.example, links, prediction.source
        self._places = {n: place for n, place in enumerate(nodes.places) if place}
        self._asked = {n for n, asked in enumerate(nodes.asked()) if asked}
        at = {key: n for n, key in enumerate(nodes.sentence_keys(), nodes.blocks["sentence"].start)}
        self._own = [at[self._source.paragraph, self._source.sentence]] if self._source else []
        cited = {at[e.paragraph, e.sentence]: e.probability for e in prediction.evidence}
        self._cited = self._candidates(dict.fromkeys(self._own, 0.0) | cited)
        self._paragraphs = list(dict.fromkeys(map(self._home, self._cited)))
        self._compared = self._compared_pair()

        # A cited sentence often has only "It" for its subject. The graph links it to that name through the
        # paragraph's opening: its first sentence, which has the title, or its own node.
        self._openings: dict[int, list[int]] = {p: [] for p in self._paragraphs}
        self._mentions: dict[int, list[int]] = {n: [] for n in at.values()}  # By sentence.
        self._costs: dict[int, Cost] = {}
        for n, place in self._places.items():
            if (paragraph := place["paragraph"]) not in self._paragraphs or n in self._cited:
                continue
            if nodes.kinds[n] not in ("sentence", "paragraph"):
                self._mentions[at[paragraph, place["sentence"]]].append(n)
                self._costs[n] = self._mention_cost(place)
            elif place["sentence"] == min(self._example.paragraphs[paragraph].layout()[1]):
                self._openings[paragraph].append(n)
                self._costs[n] = Cost(detours=1)

    def _home(self, node: int) -> int:
        return self._places[node]["paragraph"]

    def _is_opening(self, node: int) -> bool:
        return node in self._openings[self._home(node)]

    def _candidates(self, cited: dict[int, float]) -> list[int]:
        """The answer's sentence, the best of each other paragraph that matters, then the rest of theirs."""
        ranked = sorted(cited, key=lambda n: (n not in self._own, -cited[n]))
        best: dict[int, int] = {}
        for n in ranked:
            if len(best) < MAX_SENTENCES and (not best or cited[n] >= _LEAST_PROBABILITY):
                best.setdefault(self._home(n), n)
        if len(best) == 2:  # Of three, the middle one may rightly share nothing with the question.
            _, second = best
            if not self._bears_on_question(second, [n for n in ranked if self._home(n) == second]):
                del best[second]
        found = dict.fromkeys([*best.values(), *(n for n in ranked if self._home(n) in best)])
        return sorted(list(found)[:_CANDIDATES])

    def _bears_on_question(self, paragraph: int, cited: Sequence[int]) -> bool:
        """Whether its title, its first sentence or a cited one has a word of the question."""
        text, spans = self._example.paragraphs[paragraph].layout()
        texts = [text[: spans[min(spans)][1]], *(self._places[n]["text"] for n in cited)]
        return bears_on(self._example.question, " ".join(texts))

    def _compared_pair(self) -> list[int]:
        """The two paragraphs in the question's order, if its words say that it compares their subjects."""
        mentions = {
            Side((start, end), self._home(n))
            for n in self._asked
            for start, end, whole, _ in occurrences(self._places[n]["text"], self._example.question)
            if whole and self._home(n) in self._paragraphs
        }
        is_pair = len(self._paragraphs) == 2
        return compared(self._example, self._paragraphs, mentions, closed=not self._source) if is_pair else []

    def _mention_cost(self, place: TextSpan) -> Cost:
        vague = paragraph_named(place["text"], self._example, self._paragraphs) is None
        return Cost(vague=vague, headings=place["start"] < len(place["title"]))

    def _routes(self, first: int, stages: Sequence[Sequence[int]], last: int) -> Iterator[tuple[int, ...]]:
        """Every linked way from `first` to `last` that takes at most one node of each stage."""
        if not stages:
            if (first, last) in self._links:
                yield first, last
            return
        yield from self._routes(first, stages[1:], last)
        for node in stages[0]:
            if (first, node) in self._links:
                yield from ((first, *rest) for rest in self._routes(node, stages[1:], last))

    def _cost(self, route: Sequence[int]) -> Cost:
        nll = -sum(math.log(self._links[pair].weight) for pair in pairwise(route))
        return _total([Cost(links=len(route) - 1, nll=nll), *(self._costs.get(n, Cost()) for n in route)])

    def _start(self, sentence: int) -> Leg:
        """From an entity of the question, in this sentence or in its paragraph's opening."""
        openings = self._openings[self._home(sentence)]
        starts = [n for s in (sentence, *openings) for n in self._mentions.get(s, ()) if n in self._asked]
        legs = [
            Leg(self._cost(route)._replace(brevity=-len(self._places[start]["text"].split())), route, True)
            for start in starts
            for route in self._routes(start, [openings], sentence)
        ]
        return min(legs, default=Leg(Cost(unasked=1), (sentence,), True))

    def _between(self, one: int, other: int) -> Leg:
        """From one sentence to the next. Two paragraphs that are compared each have a walk of their own."""
        here, there = self._home(one), self._home(other)
        if here != there and self._compared:
            return self._start(other)
        stages = [self._openings[here], self._mentions[one], self._mentions[other], self._openings[there]]
        legs = [
            Leg(self._cost(route), route[1:], False)
            for route in self._routes(one, stages[1:3] if here == there else stages, other)
            if self._says_why(route)
        ]
        if legs:
            return min(legs)
        start = self._start(other)
        return start._replace(cost=start.cost._replace(breaks=1))

    def _says_why(self, route: Sequence[int]) -> bool:
        """Whether it shows the mention that joins two paragraphs, outside their titles."""
        for i, j in pairwise(route):
            if self._home(i) != self._home(j) and self._links[i, j].relation == "shared_mention":
                return False
            if self._is_opening(i) and self._is_opening(j):
                return False
        return not any(self._costs[n].headings for n in route if n in self._costs)

    def _holds_answer(self, sentence: int) -> bool:
        if not self._source or sentence in self._own:
            return True
        return any(whole for *_, whole, _ in occurrences(self._source.text, self._places[sentence]["text"]))

    def _orders(self) -> Iterator[tuple[int, ...]]:
        """The sentences that a chain may visit: the answer's among them, and one paragraph after another."""
        ends = set(filter(self._holds_answer, self._cited))
        for count in range(1, MAX_SENTENCES + 1):
            for order in permutations(self._cited, count):
                homes = [home for home, _ in groupby(order, self._home)]
                if self._compared:
                    fits = homes == self._compared
                else:
                    fits = sorted(homes) == sorted(self._paragraphs) and order[-1] in ends
                if fits and set(self._own) <= set(order):
                    yield order

    def best(self) -> list[Walk]:
        starts = {n: self._start(n) for n in self._cited}
        onward = {pair: self._between(*pair) for pair in permutations(self._cited, 2)}

        def legs(order: Sequence[int]) -> list[Leg]:
            return [starts[order[0]], *(onward[pair] for pair in pairwise(order))]

        def cost(order: Sequence[int]) -> Cost:
            return _total([Cost(left_out=len(self._cited) - len(order)), *(leg.cost for leg in legs(order))])

        walks: list[tuple[int, ...]] = []
        for leg in legs(min(self._orders(), key=cost)):
            walks.append(leg.nodes if leg.starts else walks.pop() + leg.nodes)
        return [Walk(walk, frozenset(filter(self._is_opening, walk))) for walk in walks]


def find_walks(nodes: Nodes, links: Links, prediction: Prediction) -> list[Walk]:
    """Join the question's entity, the cited sentences and the answer's sentence along the graph's links.

    Args:
        nodes: The question's, of all the schema's kinds.
        links: The graph's, with their attention.
        prediction: What the reader answered and cited.

    Returns:
        The walks of least `Cost`: one for each side of a comparison, and otherwise one unless it breaks.
    """
    return _Search(nodes, links, prediction).best()
