"""Which examples make up each step: a function of the seed alone, whatever the number of ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice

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


@dataclass(frozen=True)
class BatchOrder:
    """The batches of every epoch in turn. Only one epoch's are held at a time."""

    lengths: np.ndarray
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.lengths) // self.batch_size)

    def _epoch(self, number: int) -> list[np.ndarray]:
        return epoch_batches(self.lengths, self.batch_size, self.seed, number)

    def between(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """The batches of those steps, counted from 0."""
        epoch, skipped = divmod(start, self.steps_per_epoch)
        return islice(chain.from_iterable(map(self._epoch, count(epoch))), skipped, skipped + stop - start)

    def examples_before(self, step: int) -> int:
        epoch, steps = divmod(step, self.steps_per_epoch)
        return epoch * len(self.lengths) + sum(map(len, self._epoch(epoch)[:steps]))


def accumulation_steps(batch_size: int, micro_batch_size: int, ranks: int) -> int:
    return -(-batch_size // (micro_batch_size * ranks))


def micro_batches(batch: Sequence[int] | np.ndarray, rank: int, ranks: int, parts: int) -> list[np.ndarray]:
    """This rank's `parts` pieces of a global batch. Some may be empty."""
    return np.array_split(np.asarray(batch), ranks * parts)[rank::ranks]
