"""Logits -> an answer in the original text, and its supporting facts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amgn.config import CitingConfig
from amgn.data.example import Example
from amgn.data.features import ANSWER_TYPES
from amgn.data.nodes import Nodes
from amgn.nn.output import ReaderOutput
from amgn.prediction import Evidence, Prediction, Quote

Pairs = Mapping[frozenset[int], float]

_TINY = 1e-12


class Answer(NamedTuple):
    text: str
    confidence: float
    source: Quote | None


def decode(
    nodes: Nodes, output: ReaderOutput, config: CitingConfig, pairs: Pairs | None = None
) -> Prediction:
    """`output` is one question's: (L,), (L,), (3,), (S,), with any padding. `pairs` are the selector's."""
    answer = read_answer(nodes, output, config.max_answer_tokens)
    paragraphs = [sentence["paragraph"] for sentence in nodes.sentences]
    logits, source = output.support[: len(paragraphs)], answer.source
    probabilities = logits.sigmoid().tolist()
    fitting = {pair: odds for pair, odds in (pairs or {}).items() if not source or source.paragraph in pair}
    cited = _cite(logits.tolist(), probabilities, paragraphs, config, fitting)
    evidence = [Evidence(**nodes.sentences[s], probability=probabilities[s]) for s in cited]
    return assemble(nodes.example, answer, evidence, paragraphs, nodes.features.dropped)


def assemble(
    example: Example,
    answer: Answer,
    evidence: Sequence[Evidence],
    read: Iterable[int],
    dropped: Iterable[int],
) -> Prediction:
    """`read` are the paragraphs that the reader saw."""
    indices = tuple(dict.fromkeys(read))
    return Prediction(
        id=example.id,
        answer=answer.text,
        supporting_facts=tuple(
            dict.fromkeys(example.paragraphs[e.paragraph].cite(e.sentence) for e in evidence)
        ),
        paragraphs=tuple(example.paragraphs[p].title for p in indices),
        dropped=tuple(dropped),
        paragraph_indices=indices,
        confidence=answer.confidence,
        evidence=tuple(evidence),
        source=answer.source,
    )


def read_answer(nodes: Nodes, output: ReaderOutput, max_tokens: int) -> Answer:
    kinds, features = output.answer_type.softmax(0), nodes.features
    if (kind := ANSWER_TYPES[int(kinds.argmax())]) != "span":
        return Answer(kind, float(kinds.max()), None)
    visible = torch.tensor(features.char_end) > torch.tensor(features.char_start)
    paragraph = torch.where(visible, torch.tensor(features.token_paragraph), -1)
    first, last = best_span(paragraph, output.start, output.end, max_tokens)
    source = Quote(**nodes.span(first, last))
    odds = span_probability(output.start, output.end, first, last)
    return Answer(source.text, float(kinds.max()) * odds, source)


def span_probability(start: Tensor, end: Tensor, first: int, last: int) -> float:
    """Of (L,) logits."""
    return float(start.softmax(0)[first] * end.softmax(0)[last])


def best_span(paragraph: Tensor, start: Tensor, end: Tensor, max_tokens: int) -> tuple[int, int]:
    """The first and last token of the best span within one paragraph.

    `paragraph` is (L,), and -1 where no span may start or end. The logits are (L,), with any padding.
    """
    length = len(paragraph)
    first = torch.arange(length)[:, None]
    last = (first + torch.arange(min(max_tokens, length))).clamp(max=length - 1)
    allowed = (paragraph[first] >= 0) & (paragraph[first] == paragraph[last])
    best = int(torch.where(allowed, start[first] + end[last], -torch.inf).argmax())
    return best // last.shape[1], int(last.flatten()[best])


def _cite(
    logits: list[float], probabilities: list[float], paragraphs: list[int], config: CitingConfig, pairs: Pairs
) -> list[int]:
    """The sentence nodes over the threshold, and always the best one.

    With `cited_paragraphs`, exactly that many paragraphs are cited: each by at least its best sentence.
    If that is two, a selector that scores pairs has a say in which, among `pairs`.
    """
    best: dict[int, int] = {}
    for node in sorted(range(len(paragraphs)), key=lambda node: -logits[node]):
        best.setdefault(paragraphs[node], node)
    allowed = list(best)[: config.cited_paragraphs]
    votes = {
        pair: math.log(probability + _TINY) + sum(logits[best[p]] for p in pair)
        for pair, probability in pairs.items()
        if pair <= best.keys()
    }
    if config.cited_paragraphs == 2 and votes:
        allowed = list(max(votes, key=votes.__getitem__))
    certain = [best[p] for p in allowed[: config.cited_paragraphs or 1]]
    return [
        node
        for node, probability in enumerate(probabilities)
        if node in certain or (probability > config.support_threshold and paragraphs[node] in allowed)
    ]
