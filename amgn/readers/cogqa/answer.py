"""Answering: System 1 grows each question's graph, and System 2 picks among its candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from amgn.data.example import Example
from amgn.data.selection import Selection
from amgn.data.titles import paragraph_named
from amgn.data.tokens import PairEncoder
from amgn.decode import Answer, assemble
from amgn.explanation import Explanation, HeatMap
from amgn.prediction import Quote, Step
from amgn.readers.base import finite
from amgn.readers.cogqa.config import CogQAConfig
from amgn.readers.cogqa.graph import CognitiveGraph, Hop
from amgn.readers.cogqa.rows import choices
from amgn.readers.cogqa.systems import (
    FORMS,
    Extraction,
    GraphBatch,
    SystemOne,
    SystemTwo,
    Verdict,
    candidates,
)
from amgn.readers.passage import NULL, Passage, cite, count_dropped, no_words, read_passages, span_probability

_NOTE = (
    "The hops that System 1 took, each with its probability, and the answer that System 2 picked. "
    "A comparison shows the two paragraphs that it is between."
)


class Node(NamedTuple):
    """A paragraph that System 1 has read."""

    passage: Passage
    meaning: Tensor  # (D,)
    candidate: Quote | None  # None if the paragraph has no token.
    probability: float
    state: Tensor  # (D,), the candidate's
    margin: Tensor  # ()


def hops_from(
    graph: CognitiveGraph, passage: Passage, found: Extraction, config: CogQAConfig
) -> Iterator[Hop]:
    """The likeliest spans that beat "no span" and name another paragraph. `found` is this paragraph's."""
    start, end = (logits[: len(passage.visible)] for logits in (found.hop_start, found.hop_end))
    others = [p for p in [*graph.selected, *graph.example.readable()] if p != passage.index]
    for first in start.argsort(descending=True, stable=True)[: config.hop_spans].tolist():
        if start[first] > start[NULL] and passage.visible[first]:
            only = torch.where(torch.arange(len(start)) == first, 0, -torch.inf)
            span = passage.best_span(only, end, config.max_answer_tokens)
            quote = passage.quote(*span)
            if (target := paragraph_named(quote.text, graph.example, others)) is not None:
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
        span = passage.best_span(*logits, self.config.max_answer_tokens) if readable else (NULL, NULL)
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
            torch.tensor([graph.nodes.index(p) for p in _pair(graph)]),
        )
        verdict = self.two(GraphBatch(*(part[None].to(device) for part in batch)))
        return Verdict(*(part[0] for part in finite(*verdict)))


def _pair(graph: CognitiveGraph) -> list[int]:
    return (2 * list(graph.selected))[:2]


def conclude(graph: CognitiveGraph, nodes: Sequence[Node], verdict: Verdict) -> Explanation:
    """`verdict` is one question's."""
    example, pair, read = graph.example, _pair(graph), dict(zip(graph.nodes, nodes, strict=True))
    offered = [node.candidate is not None for node in nodes]
    if not any(offered):
        raise no_words(example)
    # A candidate must beat "no span", unless none does.
    beating = [bool(node.margin > 0) for node in nodes]
    odds = torch.where(
        torch.tensor(beating if any(beating) else offered), verdict.answer, -torch.inf
    ).softmax(0)
    options = choices(example, pair)
    forms = verdict.form[: len(FORMS) if options else FORMS.index("choice")].softmax(0)
    form = FORMS[int(forms.argmax())]

    def opening(paragraph: int) -> Quote:
        passage = read[paragraph].passage
        return Quote(**passage.places.sentence(passage.seen()[0]))

    spans: list[tuple[Quote, float]] = []
    if form == "span":
        best = nodes[int(odds.argmax())]
        assert best.candidate
        answer = Answer(
            best.candidate.text, float(forms.max() * odds.max()) * best.probability, best.candidate
        )
        path = graph.path_to(best.passage.index)
        chain = [Step(**vars(hop.span), kind="entity", weight=hop.probability) for hop in path]
        chain.append(Step(**vars(best.candidate), kind="answer", weight=float(odds.max())))
        clues = path or [hop for hop in graph.hops if {hop.span.paragraph, hop.target} == set(pair)]
        spans = [*((hop.span, hop.probability) for hop in clues), (best.candidate, best.probability)]
    else:
        sure = float((verdict.first if form == "choice" else verdict.yes).sigmoid())
        words = [options[p] for p in pair] if form == "choice" else ["yes", "no"]
        answer = Answer(words[sure < 0.5], float(forms.max()) * max(sure, 1 - sure), None)
        chain = [Step(**vars(opening(p)), kind="sentence", weight=None) for p in dict.fromkeys(pair)]
    cited = {quote.paragraph for quote, _ in spans}
    spans += [(opening(p), answer.confidence) for p in pair if p not in cited][: max(2 - len(cited), 0)]

    passages = [node.passage for node in nodes]
    prediction = assemble(example, answer, cite(example, spans), graph.nodes, count_dropped(passages))
    return Explanation(
        example,
        replace(prediction, chain=tuple(chain), route=form),
        {(passage.index, s): None for passage in passages for s in passage.seen()},
        [hop.span for hop in graph.hops],
        _NOTE,
        lambda: [_heat_map(graph, nodes, odds.tolist())],
    )


def _heat_map(graph: CognitiveGraph, nodes: Sequence[Node], odds: Sequence[float]) -> HeatMap:
    titles = [graph.example.paragraphs[p].display_title for p in graph.nodes]
    hops = {(hop.span.paragraph, hop.target): hop.probability for hop in graph.hops}
    offered = [(n, node.candidate.text) for n, node in enumerate(nodes) if node.candidate and odds[n]]
    weights = [
        [hops.get((i, j), 0.0) for j in graph.nodes] + [odds[n] * (n == row) for n, _ in offered]
        for row, i in enumerate(graph.nodes)
    ]
    columns = titles + [f"Answer: {text}" for _, text in offered]
    return HeatMap(
        "The cognitive graph", "Paragraphs lead to paragraphs and answers", titles, columns, weights
    )
