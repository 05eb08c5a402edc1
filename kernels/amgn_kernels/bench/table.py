"""A contest's rows as a table, for the terminal and for the docs. Rows may have been read back from CSV."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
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
    """A line for each contender at one point, with its times as ratios to the first one's.

    Where it was also replayed as a CUDA graph, that time and ratio stand beside the eager ones.
    """
    cells = {(row["contender"], row["pass"]): row for row in rows}
    names = list(dict.fromkeys(name.removesuffix("+graph") for name, _ in cells))
    forms = ["", "+graph"] if any(name.endswith("+graph") for name, _ in cells) else [""]
    lines = []
    for name in names:
        own = [cells.get((name, name_of_pass), {}) for name_of_pass in PASSES]
        line = [name]
        for row, name_of_pass in zip(own, PASSES, strict=True):
            for form in forms:
                ms, ours = (cells.get((who + form, name_of_pass), {}).get("ms") for who in (name, names[0]))
                line += [number(ms), f"{float(ms) / float(ours):.2f}" if ms and ours else ""]
            line.append(number(row.get("peak_mb")))
        error = max(float(row.get("error") or 0) for row in own)
        notes = dict.fromkeys(row["note"] for row in own if row.get("note"))
        lines.append([*line, f"{error:.0e}" if error else "", ", then ".join(notes)])
    rest = [f"/ {names[0]}", *["As a graph, ms", f"/ {names[0]}"] * (len(forms) - 1), "MB"]
    return markdown(
        ["", "Forward, ms", *rest, "With backward, ms", *rest, "Error", "Note"], lines, align=align
    )


def fuse_times(rows: Iterable[Mapping[str, Any]]) -> dict[tuple[str, str], dict[str, float]]:
    """Each form's milliseconds, by layer and graph."""
    times: dict[tuple[str, str], dict[str, float]] = {}
    for row in rows:
        times.setdefault((row["layer"], row["graph"]), {})[row["form"]] = float(row["ms"])
    return times


def fuse_table(rows: Iterable[Mapping[str, Any]], *, align: bool = False) -> str:
    """A line for each layer on each graph, and then the geometric mean and the worst speed-up."""
    times = fuse_times(rows)
    forms = {"eager": "PyG, ms", "fused": "Fused, ms", "fused+graph": "As a graph, ms"}
    forms = {form: title for form, title in forms.items() if all(form in ms for ms in times.values())}
    gains = {point: ms["eager"] / ms["fused"] for point, ms in times.items()}
    lines = [
        [*point, *(number(ms[form]) for form in forms), f"{gains[point]:.2f}"] for point, ms in times.items()
    ]
    for title, summary in (
        ("Geometric mean", geometric_mean(gains.values())),
        ("Worst", min(gains.values())),
    ):
        lines.append([title, *[""] * (1 + len(forms)), f"{summary:.2f}"])
    return markdown(["Layer", "Graph", *forms.values(), "PyG / fused"], lines, align=align)
