"""The ratios in layers.csv, their targets, and their tables. Rows may hold numbers or the file's text."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from amgn_kernels.bench.table import markdown, number

MODES = ("forward", "with backward")
NOISE_MB = 0.5  # Resident memory is not measured more finely than this.

Row = Mapping[str, Any]


class Comparison(NamedTuple):
    """The forms of one layer on one graph."""

    group: str  # "standard", "other" or "readers"
    layer: str
    shape: str
    graph: str
    mode: str
    degree: float  # Edges per node.
    ms: dict[str, float]  # By form.
    peak_mb: dict[str, float]
    declined: bool  # Whether the fused layer chose to run its original code.

    @property
    def label(self) -> str:
        return f"{self.layer} {self.shape}, {self.graph}, {self.mode}"

    @property
    def speed(self) -> float:
        """The faster of the eager and the compiled original, over the fused layer."""
        return min(self.ms["eager"], self.ms.get("compiled", float("inf"))) / self.ms["fused"]

    @property
    def memory(self) -> float:
        """The eager original's peak, over the fused layer's."""
        return max(self.peak_mb["eager"], NOISE_MB) / max(self.peak_mb["fused"], NOISE_MB)


class Target(NamedTuple):
    what: str
    measured: float
    least: float
    where: str = ""


def comparisons(rows: Iterable[Row]) -> list[Comparison]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in Comparison._fields[:5])].append(row)
    return [
        Comparison._make(
            (
                *key,
                int(forms[0]["edges"]) / int(forms[0]["nodes"]),
                *({row["form"]: float(row[field]) for row in forms} for field in ("ms", "peak_mb")),
                any(row["declined"] for row in forms),
            )
        )
        for key, forms in groups.items()
    ]


def targets(points: Sequence[Comparison], on_cpu: bool) -> Iterator[Target]:
    """The geometric mean, and the worst point for each other target. A GPU has only that of speed."""
    standard = [point for point in points if point.group == "standard"]
    if speeds := [point.speed for point in standard if point.mode != "forward"]:
        yield Target("Speed-up with backward, geometric mean", statistics.geometric_mean(speeds), 3)
    dense = [point for point in standard if point.degree >= 10]
    gatv2 = {mode: [p for p in dense if (p.layer, p.mode) == ("GATv2Conv", mode)] for mode in MODES}
    worst_cases = [
        *((f"GATv2Conv at 10 or more edges per node, {mode}", "speed", gatv2[mode], 8) for mode in MODES),
        ("Memory saving at 10 or more edges per node", "memory", dense, 4),
        ("Speed-up anywhere", "speed", points, 0.95),
        ("Memory saving anywhere", "memory", points, 0.95),
    ]
    for what, ratio, chosen, least in worst_cases:
        if chosen and (on_cpu or what == "Speed-up anywhere"):
            measured, where = min((getattr(point, ratio), point.label) for point in chosen)
            yield Target(what, measured, least, where)


def _pair(points: Iterable[Comparison], ratio: str) -> str:
    ratios = [getattr(point, ratio) for point in points]
    return " / ".join(f"{value:.{2 if value < 1 else 1}f}" for value in ratios)


def _grid(points: Sequence[Comparison], ratio: str) -> str:
    graphs = list(dict.fromkeys(point.graph for point in points))
    cells: dict[str, dict[str, list[Comparison]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        cells[f"{point.layer}, {point.shape}"][point.graph].append(point)
    lines = ([layer, *(_pair(found[graph], ratio) for graph in graphs)] for layer, found in cells.items())
    return markdown(["Layer", *graphs], lines)


def _plain_forms(point: Comparison) -> str:
    """The speed-up over each rewrite of the layer in plain PyTorch."""
    forms = [form for form in point.ms if form not in ("fused", "eager", "compiled")]
    return "".join(f"; {point.ms[form] / point.ms['fused']:.1f} over the {form} form" for form in forms)


def _list(points: Sequence[Comparison]) -> str:
    cases = defaultdict(list)
    for point in points:
        cases[point.layer, point.shape, point.graph + " (runs the original)" * point.declined].append(point)
    lines = (
        [
            *case,
            " / ".join(number(p.ms["fused"]) for p in pair),
            _pair(pair, "speed") + _plain_forms(pair[-1]),
            _pair(pair, "memory"),
        ]
        for case, pair in cases.items()
    )
    return markdown(["Layer", "Shape", "Graph", "Fused, ms", "Speed-up", "Memory saving"], lines)


def render_relational(rows: Sequence[Row]) -> str:
    """The section for relational.csv."""
    lines = (
        [
            *(point.layer, point.shape, point.graph + " (runs the original)" * point.declined),
            number(point.ms["fused"]),
            *(
                f"{point.ms[form] / point.ms['fused']:.2f}" if form in point.ms else ""
                for form in ("eager", "compiled")
            ),
            f"{point.memory:.1f}",
        ]
        for point in comparisons(rows)
    )
    return markdown(
        ["Layer", "Shape", "Graph", "Ours, ms", "Eager / ours", "Compiled / ours", "Memory saving"], lines
    )


def render(rows: Sequence[Row]) -> str:
    """The section of the page of results, without its heading."""
    points = comparisons(rows)
    standard = [point for point in points if point.group == "standard"]
    others = [point for point in points if point.group != "standard"]
    modes = " / ".join(dict.fromkeys(point.mode for point in points))
    compiled = any("compiled" in point.ms for point in standard)
    found = targets(points, on_cpu=rows[0]["hardware"].endswith("threads"))
    parts = [
        f"Ratios are the original over the fused layer, and each cell is {modes}. "
        "[Benchmarks](../../docs/benchmarks.md#fused-layers) gives the method.",
        markdown(
            ["Target", "At least", "Measured", "Worst point"],
            ([what, f"{least:g}", f"{measured:.2f}", where] for what, measured, least, where in found),
        ),
    ]
    if standard:
        parts += [
            f"Speed-up over {'the faster of eager and compiled' if compiled else 'eager'} PyG:",
            _grid(standard, "speed"),
            "Peak memory saving over eager PyG:",
            _grid(standard, "memory"),
        ]
    if others:
        parts += [
            "Other shapes and layers, against the eager original. Ratios to other forms are with backward.",
            _list(others),
        ]
    return "\n\n".join(parts)
