"""Percentile bootstrap intervals over questions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 10_000

Figures = Mapping[str, float]


class Interval(NamedTuple):
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


def intervals(rows: Sequence[Figures]) -> dict[str, Interval]:
    """The mean of each figure over the questions that have it. The same rows give the same intervals.

    Args:
        rows: Each question's figures, by name.
    """
    found: dict[str, Interval] = {}
    keys = list(dict.fromkeys(key for row in rows for key in row))
    # Figures that the same questions have share their resamples.
    alike: dict[bytes, list[str]] = {}
    for key in keys:
        alike.setdefault(bytes(key in row for row in rows), []).append(key)
    for names in alike.values():
        values = np.array([[row[name] for name in names] for row in rows if names[0] in row], dtype=float)
        random, count = np.random.default_rng(0), len(values)
        draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        bounds = np.quantile([draw @ values / count for draw in draws], [0.025, 0.975], axis=0)
        found |= dict(zip(names, map(Interval, values.mean(0).tolist(), *bounds.tolist()), strict=True))
    return {key: found[key] for key in keys}


def differences(first: Sequence[Figures], second: Sequence[Figures]) -> dict[str, Interval]:
    """`second` less `first`, paired by question, for the figures that both have."""
    pairs = zip(first, second, strict=True)
    return intervals([{key: float(b[key]) - a[key] for key in b if key in a} for a, b in pairs])
