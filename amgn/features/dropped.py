"""Totals of what truncation and the caps removed."""

from collections import Counter
from collections.abc import Iterable, Sequence

from amgn.features.features import DROPPED


def report_dropped(rows: Iterable[Sequence[int]]) -> str:
    """One line from each question's `Features.dropped`."""
    totals: Counter[str] = Counter()
    affected: Counter[str] = Counter()
    for row in rows:
        counts = {name: count for name, count in zip(DROPPED, row, strict=True) if count}
        totals.update(counts)
        affected.update(counts.keys())
    parts = [f"{totals[name]:,} {name} ({affected[name]:,} questions)" for name in DROPPED if totals[name]]
    return "dropped: " + (", ".join(parts) or "nothing")
