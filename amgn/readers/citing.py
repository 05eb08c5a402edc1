"""Sentences' logits -> the sentences that a prediction cites."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from amgn.config import CitingConfig
from amgn.data.example import Example
from amgn.features.question import named_pair
from amgn.text.words import stems

Pairs = Mapping[frozenset[int], float]

_TINY = 1e-12
_PARTNER = 0.75  # Of `support_threshold`: what the second paragraph of the likeliest pair needs.


def cite(
    example: Example,
    logits: Tensor,
    paragraphs: Sequence[int],
    answering: Sequence[int],
    config: CitingConfig,
    pairs: Pairs,
) -> list[int]:
    """Choose the paragraphs to cite, and in them the sentences over the threshold.

    Args:
        example: The question.
        logits: (S,), of each sentence node.
        paragraphs: (S,), each one's paragraph.
        answering: The nodes that the answer was taken from, which are always cited.
        config: With `cited_paragraphs`, exactly so many are cited, each by at least its best sentence.
        pairs: The selector's probabilities. They have a say if that is two, or with `further_threshold`.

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
    ranked = list(dict.fromkeys([*homes, *best]))

    if count := config.cited_paragraphs:
        allowed = needed = list(pair) if count == 2 and pair else ranked[:count]
    elif config.further_threshold is not None and pair:
        first, second = sorted(pair, key=ranked.index)
        # A yes or no about two things rests on both, though one may be enough to say no.
        compared = not answering and named_pair(example, pair)
        likely = probabilities[best[second]] > _PARTNER * config.support_threshold
        needed = [] if answering else [first]
        allowed = [*pair, *(p for p in best if probabilities[best[p]] > config.further_threshold)]
        # Of three paragraphs, the middle one may rightly share nothing with the question.
        aside = stems(example.question).isdisjoint(stems(example.paragraphs[second].layout()[0]))
        if aside and not compared and set(allowed) == pair and second not in homes:
            allowed = [first]
        elif compared or likely:
            needed.append(second)
    else:
        allowed, needed = list(best), list(best)[:1]
    certain = {*answering, *(best[p] for p in needed)}
    return [
        node
        for node, probability in enumerate(probabilities)
        if node in certain or (probability > config.support_threshold and paragraphs[node] in allowed)
    ]
