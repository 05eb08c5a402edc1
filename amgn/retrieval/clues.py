"""What the search knows of each pair of candidates, which a model's rules add to its selector's logits.

The selector learnt among distractors that seldom mention each other. A second hop's candidates nearly all do,
so alone it takes a linked pair that has little to do with the question.
"""

from collections import Counter
from collections.abc import Callable, Sequence, Set

import numpy as np

from amgn.data.example import Paragraph
from amgn.retrieval.terms import terms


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


def search_clues(
    question: str, paragraphs: Sequence[Paragraph], ranks: Sequence[int], rarity: Callable[[str], float]
) -> np.ndarray:
    """How well both of a pair rank, how much of the question they cover, and how rare a word joins them.

    Args:
        question: As it was asked.
        paragraphs: The P candidates.
        ranks: (P,), from 1, in the search for the question alone.
        rarity: `Retriever.rarity`.

    Returns:
        (3, P, P), each symmetric.
    """
    asked, said = terms(question), [set(terms(paragraph.layout()[0])) for paragraph in paragraphs]
    titles = [p.title or p.id or p.sentences for p in paragraphs]
    bridges = _bridges(titles, [own.difference(asked) for own in said], rarity)
    return np.stack([-np.log(np.maximum.outer(ranks, ranks)), _coverage(asked, said), bridges])
