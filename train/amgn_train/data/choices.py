"""Which of a question's paragraphs each component is trained on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from amgn.data.example import Example
from amgn.features.labels import answer_paragraphs, is_yes_or_no


class Choice(NamedTuple):
    paragraphs: Callable[[int, Example], Sequence[int]]  # From a question's position in the data, and itself.
    settings: Any  # JSON of what decides them, for the cache's key.


def gold_and_distractors(negatives: int | None, seed: int) -> Choice:
    """For a selector: each gold paragraph, and a sample of the others."""

    def paragraphs(position: int, example: Example) -> list[int]:
        others = np.random.default_rng([seed, position]).permutation(example.distractors())
        return example.gold() + others[:negatives].tolist()

    return Choice(paragraphs, [negatives, seed])


def gold_of_yes_or_no() -> Choice:
    """For a judge: the gold paragraphs of a question whose answer is yes or no."""
    return Choice(lambda _, e: answer_paragraphs(e) if e.labels and is_yes_or_no(e.labels) else [], None)


def shuffled(chosen: Sequence[Sequence[int]], seed: int) -> Choice:
    """For a reader: those `chosen` for each question, in an order that tells nothing."""
    return Choice(
        lambda at, _: np.random.default_rng([seed, at]).permutation(chosen[at]).tolist(), [chosen, seed]
    )
