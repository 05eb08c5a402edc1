"""The cognitive graph, which grows from a frontier of paragraphs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from amgn.data.example import Example
from amgn.features.question import paragraph_named
from amgn.features.spans import TextSpans
from amgn.prediction import Quote
from amgn.text.names import find_title, likeness


class Hop(NamedTuple):
    span: Quote  # Its sentence is a clue for reading the target.
    target: int
    probability: float


class CognitiveGraph:
    """It starts from the selected paragraphs that the question names.

    When the frontier runs out, the next selected paragraph joins it. Hops may reach `beyond` others.
    Where the example has a corpus behind it, those may be anywhere in it, and `example` grows by them.
    """

    def __init__(self, example: Example, selected: Sequence[int], beyond: int) -> None:
        self.example, self.selected, self._beyond = example, selected, beyond
        self.nodes: list[int] = []  # In reading order.
        self.hops: list[Hop] = []
        self._waiting = [
            p for p in selected if find_title(example.paragraphs[p].display_title, example.question)
        ]

    @property
    def pair(self) -> list[int]:
        """The two paragraphs that a comparison would be between. A lone one stands for both."""
        return (2 * list(self.selected))[:2]

    def take_frontier(self) -> list[int]:
        """The paragraphs to read now, which become nodes. Empty when the graph is complete."""
        frontier = self._waiting or [p for p in self.selected if p not in self.nodes][:1]
        self.nodes += frontier
        self._waiting = []
        return frontier

    def target(self, name: str, source: int) -> int | None:
        """The paragraph that a hop's span names: one in hand, unless the corpus has a closer title."""
        others = [p for p in [*self.selected, *self.example.readable()] if p != source]
        known = paragraph_named(name, self.example, others)
        if not self.example.look_up or not self._beyond:
            return known
        if known is not None and likeness(name, self.example.paragraphs[known].display_title) == 1:
            return known
        held = self.example.paragraphs
        found = [paragraph for paragraph in self.example.look_up(name) if paragraph not in held]
        wider = replace(self.example, paragraphs=(*held, *found))
        best = paragraph_named(name, wider, [*others, *range(len(held), len(wider.paragraphs))])
        if best is None or best < len(held):
            return best
        self.example = replace(self.example, paragraphs=(*held, wider.paragraphs[best]), clues=None)
        return len(held)

    def add(self, hops: Iterable[Hop]) -> None:
        """Record these hops, and put their new targets on the frontier while there is room."""
        for hop in hops:
            if hop.target not in self.nodes + self._waiting:
                if hop.target not in self.selected:
                    if not self._beyond:
                        continue
                    self._beyond -= 1
                self._waiting.append(hop.target)
            if not any((h.span.paragraph, h.target) == (hop.span.paragraph, hop.target) for h in self.hops):
                self.hops.append(hop)

    def prompt(self, paragraph: int) -> str:
        """What System 1 reads beside a paragraph: the question, then the clues that lead there."""
        spans = (hop.span for hop in self.hops if hop.target == paragraph)
        clues = (TextSpans(self.example, s.paragraph).sentence(s.sentence)["text"] for s in spans)
        return " ".join([self.example.question, *clues])

    def links(self) -> list[list[int]]:
        """[i][j] is 1 if node i hops to node j."""
        pairs = {(hop.span.paragraph, hop.target) for hop in self.hops}
        return [[int((i, j) in pairs) for j in self.nodes] for i in self.nodes]

    def path_to(self, paragraph: int) -> list[Hop]:
        """The hops by which a paragraph was first reached, from the earliest."""
        earlier = self.nodes[: self.nodes.index(paragraph)]
        last = next((h for h in self.hops if h.target == paragraph and h.span.paragraph in earlier), None)
        return [*self.path_to(last.span.paragraph), last] if last else []
