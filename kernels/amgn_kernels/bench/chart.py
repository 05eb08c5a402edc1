"""The quick benchmarks as one chart. This alone needs matplotlib. Rows may have been read back from CSV."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from amgn_kernels.backends import BACKENDS
from amgn_kernels.bench.contest import FLOORS
from amgn_kernels.bench.table import fuse_times, number

Rows = Sequence[Mapping[str, Any]]

_OURS, _BASELINE, _FLOOR = "C3", "C0", "grey"


def _contest(panel: Any, rows: Rows) -> None:
    times = {
        row["contender"]: float(row["ms"]) for row in rows if row["pass"] == "forward+backward" and row["ms"]
    }
    names = [name for name in times if not name.endswith("+graph")]
    forms = {"": "eager", "+graph": "as a CUDA graph"} if len(names) < len(times) else {"": "eager"}
    height = 0.8 / len(forms)
    for k, (form, label) in enumerate(forms.items()):
        timed = {at: name for at, name in enumerate(names) if name + form in times}
        colours = [
            _OURS if name.split("-")[0] in BACKENDS else _FLOOR if name in FLOORS else _BASELINE
            for name in timed.values()
        ]
        ms = [times[name + form] for name in timed.values()]
        places = [at - 0.4 + (k + 0.5) * height for at in timed]
        bars = panel.barh(places, ms, height, color=colours, alpha=0.5 if form else 1, label=label)
        panel.bar_label(bars, list(map(number, ms)), padding=2, fontsize=8)
    panel.set_yticks(range(len(names)), names)
    panel.set_xlabel("ms with backward; lower is better")
    if len(forms) > 1:
        panel.legend(frameon=False)


def _fuse(panel: Any, rows: Rows) -> None:
    gains = {", ".join(point): ms["eager"] / ms["fused"] for point, ms in fuse_times(rows).items()}
    panel.bar_label(
        panel.barh(list(gains), list(gains.values()), color=_OURS), fmt="%.1fx", padding=2, fontsize=8
    )
    panel.axvline(1, color=_BASELINE)
    panel.set_xlabel("eager PyG / fused, with backward; higher is better")


def draw(contests: Mapping[str, Rows], fuse: Rows, title: str) -> Figure:
    """A panel for each contest, under its name, and one for any rows of `fuse`."""
    count = len(contests) + bool(fuse)
    columns = min(count, 2)
    height = -(-count // columns)
    figure = Figure(figsize=(6.5 * columns, 3.4 * height), layout="constrained")
    panels = [figure.add_subplot(height, columns, at + 1) for at in range(count)]
    for panel, (name, rows) in zip(panels, {**contests, "fuse": fuse}.items(), strict=False):
        (_fuse if name == "fuse" else _contest)(panel, rows)
        panel.set_title(name)
        panel.invert_yaxis()
        panel.margins(x=0.12)
    figure.suptitle(title)
    return figure
