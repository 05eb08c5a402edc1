"""A contest's rows as a table, for the terminal and for the docs. Rows may have been read back from CSV."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from amgn_kernels.bench.contest import PASSES


def number(value: Any) -> str:
    """Three significant figures, or nothing for a missing value."""
    return "" if value in ("", None) else f"{float(f'{float(value):.3g}'):,g}"


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]], *, align: bool = False) -> str:
    table = [header, ["---"] * len(header), *lines]
    widths = [max(map(len, column)) * align for column in zip(*table, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table)


def contest_table(rows: Sequence[Mapping[str, Any]], *, align: bool = False) -> str:
    """A line for each contender at one point, with its times as ratios to the first one's."""
    cells = {(row["contender"], row["pass"]): row for row in rows}
    names = list(dict.fromkeys(name for name, _ in cells))
    lead = f"{names[0]}+graph" if f"{names[0]}+graph" in names else names[0]
    lines = []
    for name in names:
        own = [cells.get((name, name_of_pass), {}) for name_of_pass in PASSES]
        line = [name]
        for row, name_of_pass in zip(own, PASSES, strict=True):
            ms, ours = row.get("ms"), cells[lead, name_of_pass]["ms"]
            line += [number(ms), f"{float(ms) / float(ours):.2f}" if ms else "", number(row.get("peak_mb"))]
        error = max(float(row.get("error") or 0) for row in own)
        notes = dict.fromkeys(row["note"] for row in own if row.get("note"))
        lines.append([*line, f"{error:.0e}" if error else "", ", then ".join(notes)])
    header = ["", "Forward, ms", f"/ {lead}", "MB", "With backward, ms", f"/ {lead}", "MB", "Error", "Note"]
    return markdown(header, lines, align=align)
