"""Bootstrap intervals over questions, widened by the spread between seeds where there are several."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

RESAMPLES = 10_000

Figures = Mapping[str, float]
Run = Sequence[Figures]  # Each question's figures, by name.


class Interval(NamedTuple):
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


def intervals(run: Run) -> dict[str, Interval]:
    """The mean of each figure over the questions that have it. The same rows give the same intervals."""
    return differences([[dict.fromkeys(row, 0.0) for row in run]], [run])


def differences(first: Sequence[Run], second: Sequence[Run]) -> dict[str, Interval]:
    """The mean of `second` less that of `first`, paired by question, for the figures that all runs have.

    Args:
        first: One run for each seed, all on the same questions in the same order.
        second: The same. Its seeds need not be those of `first`, nor as many.
    """
    runs = [*first, *second]
    shared = [[key for key in rows[0] if all(key in row for row in rows)] for rows in zip(*runs, strict=True)]
    keys, found = list(dict.fromkeys(key for row in shared for key in row)), dict[str, Interval]()
    # Figures that the same questions have share their resamples.
    alike: dict[bytes, list[str]] = {}
    for key in keys:
        alike.setdefault(bytes(key in row for row in shared), []).append(key)
    for has, names in alike.items():
        values = np.array([[[row[n] for n in names] for row in compress(run, has)] for run in runs], float)
        found |= dict(zip(names, _difference(*np.split(values, [len(first)])), strict=True))
    return {key: found[key] for key in keys}


def _difference(first: np.ndarray, second: np.ndarray) -> list[Interval]:
    """From two (seeds, questions, figures) arrays.

    Resampling three seeds would understate their spread, so it enters by its variance, with Student's tails.
    """
    gaps = second.mean(0) - first.mean(0)
    random, count, mean = np.random.default_rng(0), len(gaps), gaps.mean(0)
    picks = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
    draws = np.array([pick @ gaps / count for pick in picks])
    if sides := [side for side in (first, second) if len(side) > 1]:
        spreads = [side.mean(1).var(0, ddof=1) / len(side) for side in sides]
        # The questions' draws already hold the part of that spread that comes from single answers.
        added = sum(np.maximum(spread - _noise(side), 0) for side, spread in zip(sides, spreads, strict=True))
        doubt = sum(spread**2 / (len(side) - 1) for side, spread in zip(sides, spreads, strict=True))
        freedom = np.clip((draws.var(0) + added) ** 2 / (doubt + 1e-30), 1, 1e6)  # Welch and Satterthwaite.
        errors = draws - mean + random.normal(size=draws.shape) * np.sqrt(added)
        draws = mean + errors / np.sqrt(random.chisquare(freedom, draws.shape) / freedom)
    return list(map(Interval, mean.tolist(), *np.quantile(draws, [0.025, 0.975], axis=0).tolist()))


def _noise(side: np.ndarray) -> np.ndarray:
    """The variance of a side's mean that neither its seeds nor its questions explain alone: (figures,)."""
    seeds, count, _ = side.shape
    residuals = side - side.mean(0) - side.mean(1, keepdims=True) + side.mean((0, 1))
    return (residuals**2).sum((0, 1)) / ((seeds - 1) * max(count - 1, 1) * seeds * count)
