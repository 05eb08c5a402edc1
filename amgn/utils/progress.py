"""Progress on stderr, fit for a terminal or a log file."""

import sys

from tqdm import tqdm


def progress(
    label: str, total: int | None, *, done: int = 0, show: bool = True, unit: str = "examples"
) -> tqdm:
    """A bar that counts work, with its rate and, if there is a total, the time remaining."""
    count = (
        "{n_fmt}, {rate_noinv_fmt}"
        if total is None
        else "{n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left"
    )
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=f" {unit}",
        disable=not show,
        position=0,  # A bar within another would move the cursor, even in a log file.
        smoothing=0.05,
        mininterval=0.5 if sys.stderr.isatty() else 30,
        maxinterval=60,
        bar_format="{desc}: " + count + "{postfix}" + ("" if sys.stderr.isatty() else "\n"),
    )
