"""Logits -> an answer in the original text, and its supporting facts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from amgn.config import ReaderConfig
from amgn.data.example import Example, Fact
from amgn.data.features import ANSWER_TYPES, Features
from amgn.nn.output import ReaderOutput


@dataclass(frozen=True)
class Prediction:
    id: str
    answer: str
    supporting_facts: tuple[Fact, ...]
    paragraphs: tuple[str, ...]  # The titles that the reader was given.
    dropped: tuple[int, ...]  # Counts named by `features.DROPPED`.


def decode(example: Example, features: Features, output: ReaderOutput, config: ReaderConfig) -> Prediction:
    """`output` is one question's: (L,), (L,), (3,), (S,), with any padding."""
    answer = ANSWER_TYPES[int(output.answer_type.argmax())]
    if answer == "span":
        first, last = _best_span(features, output.start, output.end, config.max_answer_tokens)
        text = example.paragraphs[features.token_paragraph[first]].layout()[0]
        answer = text[features.char_start[first] : features.char_end[last]].strip()

    paragraphs = [features.token_paragraph[start] for start in features.sentence_start]
    cited = _cite(output.support[: len(paragraphs)].sigmoid().tolist(), paragraphs, config)
    facts = [(example.paragraphs[paragraphs[s]].title, features.sentence_index[s]) for s in cited]
    titles = tuple(example.paragraphs[p].title for p in dict.fromkeys(paragraphs))
    return Prediction(example.id, answer, tuple(dict.fromkeys(facts)), titles, tuple(features.dropped))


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


def _cite(probabilities: list[float], paragraphs: list[int], config: ReaderConfig) -> list[int]:
    """The sentence nodes over the threshold, and always the best one.

    With `cited_paragraphs`, exactly that many paragraphs are cited: each by at least its best sentence.
    """
    best: dict[int, int] = {}
    for node in sorted(range(len(paragraphs)), key=lambda node: -probabilities[node]):
        best.setdefault(paragraphs[node], node)
    certain = list(best.values())[: config.cited_paragraphs or 1]
    allowed = list(best)[: config.cited_paragraphs]
    return [
        node
        for node, probability in enumerate(probabilities)
        if node in certain or (probability > config.support_threshold and paragraphs[node] in allowed)
    ]
