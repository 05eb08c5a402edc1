"""What a stage says of itself as it trains: the line in the log, and the curves."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from amgn_train.curves import Curves
from amgn_train.ranks import Ranks
from amgn_train.trainer import Step

T = TypeVar("T")

_SMOOTHING = 0.05


class Meter:
    """Measures the steps between one report and the next.

    Args:
        curves: None except on the first rank.
        rate: The learning rate of a step, counted from 0.
    """

    def __init__(self, bar: tqdm, curves: Curves | None, rate: Callable[[int], float], ranks: Ranks) -> None:
        self._bar, self._curves, self._rate, self._ranks = bar, curves, rate, ranks
        self._smooth: dict[str, float] = {}
        self.restart()

    def restart(self) -> None:
        """Leave the time until now, such as that of scoring, out of the next report."""
        self._examples, self._tokens, self._waited, self._start = 0, 0, 0.0, time.monotonic()

    def waiting_for(self, batches: Iterable[T]) -> Iterator[T]:
        """The same batches. The time that each takes to come counts as waiting for data."""
        asked = time.monotonic()
        for batch in batches:
            self._waited += time.monotonic() - asked
            yield batch
            asked = time.monotonic()

    def count(self, lengths: np.ndarray) -> None:
        """Add a global batch, by the tokens in each of its examples."""
        self._examples += len(lengths)
        self._tokens += int(lengths.sum())

    def report(self, steps: Sequence[Step], skipped_steps: int | None) -> None:
        """Log these steps. `skipped_steps` is None without loss scaling. All ranks call this together."""
        seconds = time.monotonic() - self._start
        pace = {
            "examples_per_second": self._examples / seconds,
            "tokens_per_second": self._tokens / seconds,
            "data_wait_share": max(self._ranks.gather(self._waited / seconds)),  # The slowest holds up all.
        }
        for position, step in enumerate(steps, 1):
            self._average({"loss": step.loss, **step.terms, **pace})
            scalars = {"loss": step.loss, "learning_rate": self._rate(step.number - 1), **pace}
            scalars |= {f"loss/{name}": value for name, value in step.terms.items()}
            scalars |= {} if step.skipped else {"gradient_norm": step.gradient_norm}
            if skipped_steps is not None:
                scalars["skipped_steps"] = skipped_steps - sum(later.skipped for later in steps[position:])
            if self._curves:
                self._curves.add(step.number, **scalars)
        smooth = self._smooth
        terms = ", ".join(f"{name} {smooth[name]:.3f}" for name in steps[-1].terms)
        line = f"loss {smooth['loss']:.3f}" + (f" ({terms})" if terms else "")
        line += f", {smooth['tokens_per_second']:,.0f} tokens/s"
        line += f", {smooth['data_wait_share']:.0%} waiting for data"
        line += "" if skipped_steps is None else f", {skipped_steps} steps skipped"
        self._bar.set_postfix_str(line, refresh=False)
        self._bar.update(self._examples)

    def _average(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            before = self._smooth.get(name, value)
            self._smooth[name] = before + _SMOOTHING * (value - before)
