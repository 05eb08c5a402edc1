"""Answering: System 1 grows each question's graph, and System 2 picks among its candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from amgn.data.example import Example, Selection
from amgn.explain.explanation import Explanation
from amgn.features.tokens import PairEncoder
from amgn.readers.base import finite
from amgn.readers.cogqa.conclusion import Node, conclude
from amgn.readers.cogqa.config import CogQAConfig
from amgn.readers.cogqa.graph import CognitiveGraph, Hop
from amgn.readers.cogqa.systems import Extraction, GraphBatch, SystemOne, SystemTwo, Verdict, candidates
from amgn.readers.decoding import span_probability
from amgn.readers.passage import NULL, Passage, read_passages


def hops_from(
    graph: CognitiveGraph, passage: Passage, found: Extraction, config: CogQAConfig
) -> Iterator[Hop]:
    """The likeliest spans that beat "no span" and name another paragraph. `found` is this paragraph's."""
    start, end = (logits[: len(passage.visible)] for logits in (found.hop_start, found.hop_end))
    for first in start.argsort(descending=True, stable=True)[: config.hop_spans].tolist():
        if start[first] > start[NULL] and passage.visible[first]:
            only = torch.where(torch.arange(len(start)) == first, 0, -torch.inf)
            span = passage.best_span(only, end, config.rules)
            quote = passage.quote(*span)
            if (target := graph.target(quote.text, passage.index)) is not None:
                yield Hop(quote, target, span_probability(start, end, *span))


@dataclass(frozen=True)
class CogQAAnswerer:
    one: SystemOne
    two: SystemTwo
    encode: PairEncoder
    config: CogQAConfig

    @torch.inference_mode()
    def __call__(
        self, examples: Sequence[Example], selections: Sequence[Selection], size: int
    ) -> list[Explanation]:
        graphs = [
            CognitiveGraph(example, selection.paragraphs, self.config.extra_paragraphs)
            for example, selection in zip(examples, selections, strict=True)
        ]
        nodes: dict[CognitiveGraph, list[Node]] = {graph: [] for graph in graphs}
        device = self.two.send.weight.device
        # All questions' frontiers are read together.
        while frontier := [(graph, p) for graph in graphs for p in graph.take_frontier()]:
            passages = [Passage(self.encode, graph.prompt(p), graph.example, p) for graph, p in frontier]
            rows = read_passages(lambda batch: finite(*self.one(batch)), passages, size, device)
            for (graph, _), passage, row in zip(frontier, passages, rows, strict=True):
                graph.add(hops_from(graph, passage, Extraction(*row), self.config))
                nodes[graph].append(self._node(passage, Extraction(*row)))
        return [conclude(graph, nodes[graph], self._reason(graph, nodes[graph], device)) for graph in graphs]

    def _node(self, passage: Passage, found: Extraction) -> Node:
        logits, readable = (found.answer_start, found.answer_end), bool(passage.visible.any())
        span = passage.best_span(*logits, self.config.rules) if readable else (NULL, NULL)
        state, margin = candidates(Extraction(*(part[None] for part in found)), torch.tensor([span]))
        quote = passage.quote(*span) if readable else None
        # A view would keep its whole batch alive.
        return Node(
            passage, found.meaning.clone(), quote, span_probability(*logits, *span), state[0], margin[0]
        )

    def _reason(self, graph: CognitiveGraph, nodes: Sequence[Node], device: torch.device) -> Verdict:
        batch = GraphBatch(
            torch.stack([node.meaning for node in nodes]),
            torch.stack([node.state for node in nodes]),
            torch.stack([node.margin for node in nodes]),
            torch.ones(len(nodes), dtype=torch.bool),
            torch.tensor(graph.links()),
            torch.tensor([graph.nodes.index(p) for p in graph.pair]),
        )
        verdict = self.two(GraphBatch(*(part[None].to(device) for part in batch)))
        return Verdict(*(part[0] for part in finite(*verdict)))
