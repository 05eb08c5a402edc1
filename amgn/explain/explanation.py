"""A prediction with all that a page shows of how it was reached."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from amgn.data.example import Example
from amgn.prediction import Prediction, Quote, Step

Sentences = Mapping[tuple[int, int], float | None]


class HeatMap(NamedTuple):
    section: str
    caption: str
    rows: Sequence[str]
    columns: Sequence[str]
    weights: Sequence[Sequence[float]]  # From 0 to 1.
    walked: Container[tuple[int, int]] = ()  # The chain's cells.


class Graph(NamedTuple):
    """The part of a reader's graph that a page draws. Nodes are known by their numbers."""

    nodes: Mapping[int, tuple[str, Quote]]  # Each one's kind and place.
    links: Mapping[
        tuple[int, int], tuple[float, str]
    ]  # The weight from one node to another, and its relation.
    walks: Sequence[Sequence[int]]  # The node of each of the chain's steps, but for the answer.
    size: int  # How many nodes the whole graph has.


@dataclass(frozen=True)
class Explanation:
    example: Example
    prediction: Prediction
    # Those read, by paragraph and index, each with its probability of being a fact if the reader has one.
    sentences: Sentences
    mentions: Sequence[Quote]
    chain_note: str  # What this reader's chain and its weights mean.
    heat_maps: Callable[[], Iterable[HeatMap]] = tuple  # Deferred, since only a page needs them.
    # Deferred by a reader whose chain costs more work. Until `with_chain`, the prediction then has none.
    find_chain: Callable[[], tuple[Step, ...]] | None = None
    graph: Callable[[], Graph | None] = lambda: None  # Deferred as the heat maps are.

    def with_chain(self) -> Self:
        """The same explanation, with the chain in its prediction."""
        if self.find_chain is None:
            return self
        return replace(self, prediction=replace(self.prediction, chain=self.find_chain()), find_chain=None)

    def with_verdict(self, prediction: Prediction) -> Self:
        """The same explanation, unless `prediction` is "not found". That has no chain or weights to show."""
        if prediction.found:
            return self
        return replace(self, prediction=prediction, heat_maps=tuple, find_chain=None, graph=lambda: None)


def sentence_labels(sentences: Iterable[tuple[int, int]]) -> dict[tuple[int, int], str]:
    """The labels S1, S2 and so on, by paragraph and sentence, as the page calls them."""
    return {sentence: f"S{n}" for n, sentence in enumerate(sentences, 1)}
