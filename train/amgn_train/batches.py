"""Which examples make up each step: a function of the seed alone, whatever the number of ranks."""

from collections.abc import Sequence

import numpy as np

_POOL = 50  # Batches that are sorted by length together; more would pad less and shuffle less.


def epoch_batches(lengths: np.ndarray, batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Every example once, in batches of similar length, in random order."""
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(len(lengths))
    batches = []
    for first in range(0, len(order), batch_size * _POOL):
        pool = order[first : first + batch_size * _POOL]
        pool = pool[np.argsort(lengths[pool], kind="stable")]
        batches += np.split(pool, range(batch_size, len(pool), batch_size))
    return [batches[i] for i in rng.permutation(len(batches))]


def accumulation_steps(batch_size: int, micro_batch_size: int, ranks: int) -> int:
    return -(-batch_size // (micro_batch_size * ranks))


def micro_batches(batch: Sequence[int] | np.ndarray, rank: int, ranks: int, parts: int) -> list[np.ndarray]:
    """This rank's `parts` pieces of a global batch. Some may be empty."""
    return np.array_split(np.asarray(batch), ranks * parts)[rank::ranks]
