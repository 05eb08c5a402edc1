"""Sentences' logits -> the sentences that a prediction cites."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from amgn.config import Rules
from amgn.data.example import Example
from amgn.features.question import bears_on

Pairs = Mapping[frozenset[int], float]

_TINY = 1e-12


def cite(
    example: Example,
    logits: Tensor,
    paragraphs: Sequence[int],
    answering: Sequence[int],
    rules: Rules,
    pairs: Pairs,
) -> list[int]:
    """Rank the paragraphs, keep the first few, and cite each by its best sentence and any over the threshold.

    Args:
        example: The question.
        logits: (S,), of each sentence node.
        paragraphs: (S,), each one's paragraph.
        answering: The nodes that are cited whatever their scores, because the answer was taken from them.
        rules: Say how many paragraphs are kept.
        pairs: The selector's probability of each pair of paragraphs, if it has them.

    Returns:
        At least one node, in order.
    """
    scores, probabilities = logits.tolist(), logits.sigmoid().tolist()
    best: dict[int, int] = {}  # By paragraph, from the best one down.
    for node in sorted(range(len(paragraphs)), key=lambda node: -scores[node]):
        best.setdefault(paragraphs[node], node)
    homes = [paragraphs[node] for node in answering]
    votes = {
        pair: math.log(probability + _TINY) + sum(scores[best[p]] for p in pair)
        for pair, probability in pairs.items()
        if pair <= best.keys() and pair.issuperset(homes)
    }
    pair = max(votes, key=votes.__getitem__, default=frozenset())
    first, *others = dict.fromkeys([*homes, *(p for p in best if p in pair), *best])

    def passes(paragraph: int) -> bool:
        bar = rules.partner_threshold if paragraph in pair else rules.further_threshold if pair else None
        return probabilities[best[paragraph]] > (rules.support_threshold if bar is None else bar)

    others = others[: rules.cited_paragraphs - 1] if rules.cited_paragraphs else list(filter(passes, others))
    # Of three paragraphs, the middle one may rightly share nothing with the question.
    if rules.partner_on_topic and not rules.cited_paragraphs and {first, *others} == pair:
        others = [p for p in others if bears_on(example.question, example.paragraphs[p].layout()[0])]
    kept = {first, *others}
    certain = {*answering, *(best[p] for p in kept)}
    return [
        node
        for node, probability in enumerate(probabilities)
        if node in certain or (probability > rules.support_threshold and paragraphs[node] in kept)
    ]
