"""Logits -> an answer in the original text, and its supporting facts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amgn.config import CitingConfig, ReaderConfig, Rules
from amgn.data.example import Example
from amgn.features.features import ANSWER_TYPES, NO_ANSWER
from amgn.features.nodes import Nodes
from amgn.features.question import answer_form
from amgn.features.spans import TextSpans
from amgn.nn.calibration import calibrated
from amgn.nn.output import ReaderOutput
from amgn.prediction import Evidence, Prediction, Quote
from amgn.readers.citing import Pairs, cite


class Answer(NamedTuple):
    text: str
    confidence: float
    source: Quote | None


def decode(
    nodes: Nodes, output: ReaderOutput, config: CitingConfig, pairs: Pairs | None = None
) -> Prediction:
    """Choose one question's answer and the sentences that it cites.

    Args:
        nodes: The question's.
        output: Its logits, with any padding.
        config: The limits on the answer and on what is cited.
        pairs: The selector's probability of each pair of paragraphs, if it has them.

    Returns:
        The prediction, without a chain. It has the best answer however unlikely, until `or_not_found`.
    """
    answer = read_answer(nodes, output, config.rules)
    paragraphs = [sentence["paragraph"] for sentence in nodes.sentences]
    logits, source = output.support[: len(paragraphs)], answer.source
    probabilities = logits.sigmoid().tolist()
    answering = answer_nodes(nodes, answer, config.rules)
    cited = cite(nodes.example, logits, paragraphs, answering, config.rules, pairs or {})
    evidence = [Evidence(**nodes.sentences[s], probability=probabilities[s]) for s in cited]
    curve = config.calibration.span if source else config.calibration.yes_no
    return replace(
        assemble(nodes.example, answer, evidence, paragraphs, nodes.features.dropped),
        confidence=calibrated(answer.confidence, curve),
        no_answer_probability=float(output.answer_type.softmax(0)[NO_ANSWER:].sum()),
    )


def with_ruling(prediction: Prediction, yes: float, config: ReaderConfig) -> Prediction:
    """The same prediction, with the answer and the confidence that a judge's probability of `yes` gives."""
    curve = config.calibration.yes_no if isinstance(config, CitingConfig) else None
    answer = "yes" if yes > 0.5 else "no"
    return replace(prediction, answer=answer, confidence=calibrated(max(yes, 1 - yes), curve))


def or_not_found(prediction: Prediction, config: ReaderConfig) -> Prediction:
    """The same prediction, or "not found" if its reader doubts enough that the paragraphs hold an answer."""
    if (
        not isinstance(config, CitingConfig)
        or prediction.no_answer_probability <= config.rules.no_answer_threshold
    ):
        return prediction
    confidence = calibrated(prediction.no_answer_probability, config.calibration.not_found)
    nothing: dict[str, Any] = {"supporting_facts": (), "evidence": (), "source": None, "chain": ()}
    return replace(prediction, found=False, answer="", confidence=confidence, closest=prediction, **nothing)


def sentence_probabilities(nodes: Nodes, support: Tensor) -> dict[tuple[int, int], float]:
    """Each sentence's probability of being a fact, by paragraph and index, from (S,) logits with padding."""
    return dict(zip(nodes.sentence_keys(), support.sigmoid().tolist(), strict=False))


def answer_sentences(example: Example, source: Quote) -> list[tuple[int, int]]:
    """The paragraph and index of each sentence that a span was taken from."""
    indices = TextSpans(example, source.paragraph).sentences_under(
        source.start, source.start + len(source.text)
    )
    return [(source.paragraph, index) for index in indices]


def answer_nodes(nodes: Nodes, answer: Answer, rules: Rules) -> list[int]:
    """The sentence nodes that are cited because the answer was taken from them."""
    wanted = answer_sentences(nodes.example, answer.source) if answer.source and rules.cite_answer else []
    return [node for node, key in enumerate(nodes.sentence_keys()) if key in wanted]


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


def read_answer(nodes: Nodes, output: ReaderOutput, rules: Rules) -> Answer:
    """Choose yes, no or the best span.

    Args:
        nodes: The question's.
        output: Its logits, with any padding.
        rules: The limits on its form and its length.

    Returns:
        The answer with its probability and its place.
    """
    kinds = output.answer_type.softmax(0)[:NO_ANSWER]
    form = answer_form(nodes.example.question) if rules.answer_form else None
    word = 1 + int(kinds[1:].argmax())
    if form == "yes or no" or (form is None and kinds[word] > kinds[0]):
        return Answer(ANSWER_TYPES[word], float(kinds[word]), None)
    first, last = best_span(torch.tensor(nodes.word_numbers()), output.start, output.end, rules)
    source = Quote(**nodes.span(first, last, whole_words=rules.whole_words))
    prob = span_probability(output.start, output.end, first, last)
    return Answer(source.text, float(kinds[0]) * prob, source)


def span_probability(start: Tensor, end: Tensor, first: int, last: int) -> float:
    """The probability of the span from token `first` to token `last`, under (L,) logits of each end."""
    return float(start.softmax(0)[first] * end.softmax(0)[last])


def best_span(words: Tensor, start: Tensor, end: Tensor, rules: Rules) -> tuple[int, int]:
    """The first and last token of the best span, by the rules on its length.

    `words` is (L,), as `number_words` gives them. The logits are (L,), with any padding.
    """
    first, numbers = torch.arange(len(words))[:, None], words.cummax(0).values
    stops = torch.searchsorted(numbers, words + min(rules.max_answer_tokens, len(words)))[:, None]
    last = (first + torch.arange(max(int((stops - first).max()), 1))).clamp(max=len(words) - 1)
    allowed = (words[first] >= 0) & (words[last] >= 0) & (last < stops)
    cost = rules.word_cost * (words[last] - words[first]).clamp(max=rules.costly_words)
    scores = start[first] + end[last] - cost
    best = int(torch.where(allowed, scores, -torch.inf).argmax())
    return best // last.shape[1], int(last.flatten()[best])


def best_token_spans(allowed: Tensor, start: Tensor, end: Tensor, max_tokens: int) -> Tensor:
    """`best_span` for a batch on its device, with each token as a free word: three (B, L) -> (B, 2)."""
    width = min(max_tokens, end.shape[1])
    start, end = (torch.where(allowed, logits, -torch.inf) for logits in (start, end))
    ends = torch.cat([end, torch.full_like(end[:, : width - 1], -torch.inf)], 1).unfold(1, width, 1)
    best = (start[..., None] + ends).flatten(1).argmax(1)
    return torch.stack([best // width, best // width + best % width], 1)
