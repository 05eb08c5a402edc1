"""From a finished graph and System 2's verdict to an answer, its clues and its chain."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from amgn.explain.explanation import Explanation, HeatMap
from amgn.features.question import choices
from amgn.features.tokens import no_words
from amgn.prediction import Quote, Step
from amgn.readers.cogqa.graph import CognitiveGraph, Hop
from amgn.readers.cogqa.systems import FORMS, Verdict
from amgn.readers.decoding import Answer, assemble
from amgn.readers.passage import Passage, cite, count_dropped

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


def conclude(graph: CognitiveGraph, nodes: Sequence[Node], verdict: Verdict) -> Explanation:
    """`verdict` is one question's."""
    example, pair, read = graph.example, graph.pair, dict(zip(graph.nodes, nodes, strict=True))
    offered = [node.candidate is not None for node in nodes]
    if not any(offered):
        raise no_words(example)
    # A candidate must beat "no span", unless none does.
    beating = [bool(node.margin > 0) for node in nodes]
    probs = torch.where(
        torch.tensor(beating if any(beating) else offered), verdict.answer, -torch.inf
    ).softmax(0)
    options = choices(example, pair)
    forms = verdict.form[: len(FORMS) if options else FORMS.index("choice")].softmax(0)
    form = FORMS[int(forms.argmax())]

    def opening(paragraph: int) -> Quote:
        passage = read[paragraph].passage
        return Quote(**passage.spans.sentence(passage.seen()[0]))

    spans: list[tuple[Quote, float]] = []
    path: list[Hop] = []
    if form == "span":
        best = nodes[int(probs.argmax())]
        assert best.candidate
        answer = Answer(
            best.candidate.text, float(forms.max() * probs.max()) * best.probability, best.candidate
        )
        path = graph.path_to(best.passage.index)
        chain = [Step(**vars(hop.span), kind="entity", weight=hop.probability) for hop in path]
        chain.append(Step(**vars(best.candidate), kind="answer", weight=float(probs.max())))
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
        lambda: [_heat_map(graph, nodes, probs.tolist(), path)],
    )


def _heat_map(
    graph: CognitiveGraph, nodes: Sequence[Node], probs: Sequence[float], path: Sequence[Hop]
) -> HeatMap:
    titles = [graph.example.paragraphs[p].display_title for p in graph.nodes]
    hops = {(hop.span.paragraph, hop.target): hop.probability for hop in graph.hops}
    offered = [(n, node.candidate.text) for n, node in enumerate(nodes) if node.candidate and probs[n]]
    weights = [
        [hops.get((i, j), 0.0) for j in graph.nodes] + [probs[n] * (n == row) for n, _ in offered]
        for row, i in enumerate(graph.nodes)
    ]
    columns = titles + [f"Answer: {text}" for _, text in offered]
    walked = {(graph.nodes.index(hop.span.paragraph), graph.nodes.index(hop.target)) for hop in path}
    return HeatMap(
        "The cognitive graph", "Paragraphs lead to paragraphs and answers", titles, columns, weights, walked
    )
