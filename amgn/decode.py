"""Logits -> an answer in the original text, and its supporting facts."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from amgn.config import ReaderConfig
from amgn.data.example import Example
from amgn.data.features import ANSWER_TYPES, Features
from amgn.data.nodes import Nodes
from amgn.nn.output import ReaderOutput
from amgn.prediction import Evidence, Prediction, Quote

Pairs = Mapping[frozenset[int], float]

_TINY = 1e-12


def decode(
    example: Example,
    features: Features,
    output: ReaderOutput,
    config: ReaderConfig,
    pairs: Pairs | None = None,
) -> Prediction:
    """`output` is one question's: (L,), (L,), (3,), (S,), with any padding. `pairs` are the selector's."""
    nodes = Nodes(example, features)
    kinds = output.answer_type.softmax(0)
    answer, confidence, source = ANSWER_TYPES[int(kinds.argmax())], float(kinds.max()), None
    if answer == "span":
        first, last = _best_span(features, output.start, output.end, config.max_answer_tokens)
        source = Quote(**nodes.span(first, last))
        answer = source.text
        confidence *= float(output.start.softmax(0)[first] * output.end.softmax(0)[last])

    paragraphs = [sentence["paragraph"] for sentence in nodes.sentences]
    logits = output.support[: len(paragraphs)]
    probabilities = logits.sigmoid().tolist()
    fitting = {pair: odds for pair, odds in (pairs or {}).items() if not source or source.paragraph in pair}
    cited = _cite(logits.tolist(), probabilities, paragraphs, config, fitting)
    evidence = tuple(Evidence(**nodes.sentences[s], probability=probabilities[s]) for s in cited)

    read = tuple(dict.fromkeys(paragraphs))
    return Prediction(
        id=example.id,
        answer=answer,
        supporting_facts=tuple(
            dict.fromkeys(example.paragraphs[e.paragraph].cite(e.sentence) for e in evidence)
        ),
        paragraphs=tuple(example.paragraphs[p].title for p in read),
        dropped=tuple(features.dropped),
        paragraph_indices=read,
        confidence=confidence,
        evidence=evidence,
        source=source,
    )


def _best_span(features: Features, start: Tensor, end: Tensor, max_tokens: int) -> tuple[int, int]:
    """The first and last token of the best span within one paragraph."""
    paragraph = torch.tensor(features.token_paragraph)
    length = len(paragraph)
    visible = torch.tensor(features.char_end) > torch.tensor(features.char_start)
    first = torch.arange(length)[:, None]
    last = (first + torch.arange(min(max_tokens, length))).clamp(max=length - 1)
    allowed = visible[first] & visible[last] & (paragraph[first] == paragraph[last])
    best = int(torch.where(allowed, start[first] + end[last], -torch.inf).argmax())
    return best // last.shape[1], int(last.flatten()[best])


def _cite(
    logits: list[float], probabilities: list[float], paragraphs: list[int], config: ReaderConfig, pairs: Pairs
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
