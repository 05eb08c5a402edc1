"""What the search knows of each pair of candidates, as logits to add to the selector's.

The selector learnt among distractors that seldom mention each other. A second hop's candidates nearly all do,
so alone it takes a linked pair that has little to do with the question.
"""

from collections import Counter
from collections.abc import Callable, Sequence, Set

import numpy as np

from amgn.data.example import Paragraph
from amgn.retrieval.terms import terms

# Chosen on 483 questions of HotpotQA's dev split.
_RANK, _COVERAGE, _BRIDGE, _PATHS = 2.5, 15.0, 11.0, 1.0
_LEAST_WEIGHT = 0.01


def _coverage(asked: Sequence[str], said: Sequence[Set[str]]) -> np.ndarray:
    """(P, P): the share of the question that two have between them. A word that few have counts most."""
    has = np.array([[term in own for term in asked] for own in said], dtype=bool)
    weights = np.log((len(said) + 1) / (has.sum(0) + 0.5))
    return (has[:, None] | has) @ (weights / weights.sum())


def _bridges(
    titles: Sequence[object], said: Sequence[Set[str]], rarity: Callable[[str], float]
) -> np.ndarray:
    """(P, P): the rarity of the rarest word that two share. Parts of one text would share any word."""
    counts = Counter(term for own in said for term in own)
    shared = {term: rarity(term) for term, count in counts.items() if count > 1}
    texts = list(zip(titles, said, strict=True))
    return np.array(
        [
            [max(map(shared.__getitem__, a & b), default=0) if t != u else 0 for u, b in texts]
            for t, a in texts
        ]
    )


def pair_priors(
    question: str,
    paragraphs: Sequence[Paragraph],
    ranks: Sequence[int],
    weights: Sequence[float],
    rarity: Callable[[str], float],
) -> tuple[tuple[float, ...], ...]:
    """Favour a pair that both rank well, that covers the question, and that a rare word or a good path joins.

    Args:
        question: As it was asked.
        paragraphs: The P candidates.
        ranks: (P,), from 1, in the search for the question alone.
        weights: (P,), the summed weights of the paths that end at each.
        rarity: `Retriever.rarity`.

    Returns:
        (P, P), symmetric.
    """
    asked, said = terms(question), [set(terms(paragraph.layout()[0])) for paragraph in paragraphs]
    titles, reached = (
        [p.title or p.id or p.sentences for p in paragraphs],
        np.log(np.add(weights, _LEAST_WEIGHT)),
    )
    logits = (
        _COVERAGE * _coverage(asked, said)
        + _BRIDGE * _bridges(titles, [own.difference(asked) for own in said], rarity)
        + _PATHS * np.add.outer(reached, reached)
        - _RANK * np.log(np.maximum.outer(ranks, ranks))
    )
    return tuple(map(tuple, logits.tolist()))
