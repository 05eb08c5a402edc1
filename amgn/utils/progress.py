"""Progress on stderr, fit for a terminal or a log file."""

import sys

from tqdm import tqdm


def progress(label: str, total: int | None, *, done: int = 0, show: bool = True) -> tqdm:
    """A bar that counts examples, with their rate and the time remaining."""
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=" examples",
        disable=not show,
        position=0,  # A bar within another would move the cursor, even in a log file.
        smoothing=0.05,
        mininterval=0.5 if sys.stderr.isatty() else 30,
        maxinterval=60,
        bar_format="{desc}: {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left{postfix}"
        + ("" if sys.stderr.isatty() else "\n"),
    )
