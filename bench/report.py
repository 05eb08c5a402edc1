"""Turns bench/results into its README.md and its charts: `make report`."""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from amgn.utils.atomic import atomic_path, write_text
from amgn_kernels.bench.chart import draw
from amgn_kernels.bench.contest import FLOORS, PASSES, best_times
from amgn_kernels.bench.table import contest_table, fuse_table, markdown, number
from bench.kernels import layer_tables

Row = dict[str, str]

ROOT = Path(__file__).parents[1]
AXES = {"graphs": "B", "nodes": "N", "dim": "D", "density": "density", "dtype": "dtype"}
OURS = ("triton", "cuda", "cpp")
PLAIN_SUITES = {
    "host": "The host's work in a training step",
    "commands": "Commands, with start-up",
    "indexing": "Making an index",
    "searching": "Searching an index",
    "kills": "What a killed `amgn index` leaves",
    "onnx": "Prediction beside ONNX Runtime",
    "prepare": "Preparation",
    "tagger": "The tagger",
    "frozen": "A training step above a frozen encoder, on one core",
    "frozen_growth": "A whole run above a frozen encoder, from an empty cache",
}
COLOURS = {
    "triton": "C3",
    "cpp": "C3",
    "cuda": "C1",
    "dense": "C0",
    "compiled": "C9",
    "sdpa": "C5",
    "flex": "C6",
    "pyg": "C4",
    "sparse": "C2",
}


def _read(path: Path) -> list[Row]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def _by(rows: Iterable[Row], *keys: str) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def _contests(rows: list[Row], title: str) -> Iterable[str]:
    for point, group in _by(rows, *AXES, "source").items():
        graphs = "graphs from a file" if point[-1] == "file" else "generated graphs"
        yield f"### {title} at B={point[0]}, N={point[1]}, D={point[2]}, {point[4]}, on {graphs}"
        yield contest_table(group)


def _sweep(rows: list[Row]) -> str:
    """The leading backend against the best baseline at each point, with CUDA graphs wherever they help."""
    lines = []
    for point, group in _by(rows, *AXES).items():
        line = list(point)
        for name in PASSES:
            best = best_times(group, name)
            ours, rivals = (
                best[group[0]["contender"]],
                [other for other in best if other not in (*OURS, *FLOORS)],
            )
            rival = min(rivals, key=best.__getitem__, default=None)
            against = f"{best[rival] / ours:.2f} ({rival})" if rival else "not run"
            line += [number(ours), against, f"{ours / best['floor']:.2f}"]
        absent = {row["contender"] for row in group if not row["ms"] and row["pass"] == "forward"}
        lines.append([*line, ", ".join(sorted(absent))])
    ratios = ["Best baseline / ours", "Ours / floor"]
    return markdown(
        [*AXES.values(), "Forward, ms", *ratios, "With backward, ms", *ratios, "Did not run"], lines
    )


def _plot(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(13, 6.4), layout="constrained")
    grid = figure.subplots(2, 4, sharey="row", sharex="col")
    centre = {axis: max(_by(rows, axis).items(), key=lambda item: len(item[1]))[0][0] for axis in AXES}
    # On a GPU, show each contender under CUDA graphs where it has them.
    for panels, name_of_pass in zip(grid, PASSES, strict=True):
        timed = [
            row for row in rows if row["pass"] == name_of_pass and row["ms"] and row["contender"] != "no-op"
        ]
        names = {row["contender"] for row in timed}
        for panel, axis in zip(panels, AXES, strict=False):
            along = [
                row for row in timed if all(row[other] == centre[other] for other in AXES if other != axis)
            ]
            ticks = list(dict.fromkeys(row[axis] for row in along))
            place = {tick: i if axis == "density" else float(tick) for i, tick in enumerate(ticks)}
            for (name,), line in _by(along, "contender").items():
                if f"{name}+graph" not in names:
                    x, y = zip(*sorted((place[row[axis]], float(row["ms"])) for row in line), strict=True)
                    base = name.removesuffix("+graph")
                    style = "--" if name == "floor" else "o-"
                    panel.plot(
                        x,
                        y,
                        style,
                        color=COLOURS.get(base, "grey"),
                        label=base,
                        lw=2.5 if base in OURS else 1.2,
                        ms=4,
                    )
            panel.set(xscale="linear" if axis == "density" else "log", yscale="log")
            panel.set_xticks(list(place.values()), list(place))
            panel.xaxis.set_minor_locator(NullLocator())
            panel.grid(alpha=0.3)
            if name_of_pass == "forward+backward":
                panel.set_xlabel(AXES[axis])
        panels[0].set_ylabel(f"{name_of_pass}, ms for one hop")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False)
    figure.suptitle(f"{rows[0]['hardware']}, {centre['dtype']}; lower is better")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic_path(path) as partial:
        figure.savefig(partial, format="png", dpi=80)


def _chart(suites: dict[str, list[Row]], path: Path) -> None:
    """What `python -m amgn_kernels bench` draws, with the first point of each op."""
    contests = {}
    for suite in ("hop", "attention", "graph_attention"):
        for point, rows in list(_by(suites[suite], *AXES).items())[:1]:
            contests[f"{suite} at B={point[0]}, N={point[1]}, D={point[2]}, {point[4]}"] = rows
    _save(draw(contests, suites["fuse"], suites["fuse"][0]["hardware"]), path)


def _headline(folders: list[Path], path: Path) -> None:
    """The README's chart: the first hop of the first machine and of the last, which is a GPU if any is."""
    hops = [rows for folder in folders if (rows := _read(folder / "hop.csv"))]
    contests = {}
    for rows in hops[:1] + hops[-1:]:
        first = next(iter(_by(rows, *AXES).values()))
        shown = [
            row for row in first if "-" not in row["contender"] and not row["contender"].startswith(FLOORS)
        ]
        contests[f"{first[0]['hardware']}, {first[0]['dtype']}"] = shown
    if contests:
        _save(draw(contests, [], "One hop of 32 HotpotQA graphs: ours in red"), path)


def _model(rows: list[Row]) -> Iterable[str]:
    for (work, recipe, questions, dtype), group in _by(rows, "work", "recipe", "questions", "dtype").items():
        model = "a trained model" if recipe == "trained" else f"the shape of `{recipe}`"
        yield f"### A {work}: {model}, {questions} questions, {dtype}"
        lines = ([row["stage"], number(row["ms"]), f"{float(row['share']):.1%}"] for row in group)
        yield markdown(["Stage", "ms", "Share"], lines)


def _plain(rows: list[Row]) -> str:
    keys = [key for key in rows[0] if key not in ("hardware", "versions", "spread")]
    return markdown([key.replace("_", " ") for key in keys], ([row[key] for key in keys] for row in rows))


def _machine(folder: Path, docs: Path) -> Iterable[str]:
    names = (
        "hop",
        "attention",
        "graph_attention",
        "fuse",
        "sweep",
        "growth",
        "limit",
        "layers",
        "relational",
        "model",
        *PLAIN_SUITES,
    )
    suites = {name: _read(folder / f"{name}.csv") for name in names}
    stamp = next((rows[0] for rows in suites.values() if rows), None)
    if stamp is None:
        return
    yield f"## {stamp['hardware']}"
    versions = dict.fromkeys(row["versions"] for rows in suites.values() for row in rows)
    named = "; or ".join(text.replace(" ", ", ").replace("=", " ") for text in versions)
    yield f"Versions: {named}." + " Each row of the CSV files names its own." * (len(versions) > 1)
    if suites["fuse"]:
        _chart(suites, docs / f"{folder.name}-bench.png")
        yield f"![The ops and the fused layers beside their baselines]({folder.name}-bench.png)"
    yield from _contests(suites["hop"], "One hop")
    yield from _contests(suites["attention"], "`relation_attention` with four heads")
    yield from _contests(suites["graph_attention"], "`graph_attention` with four heads")
    if suites["fuse"]:
        yield from ("### `fuse` in the quick benchmark, with backward", fuse_table(suites["fuse"]))
    if suites["sweep"]:
        yield "### Sweep"
        if len(_by(suites["sweep"], "nodes")) > 1:  # A few chosen points make no lines.
            _plot(suites["sweep"], docs / f"{folder.name}.png")
            yield f"![Time for one hop along each axis]({folder.name}.png)"
        yield _sweep(suites["sweep"])
    if suites["limit"]:
        yield from ("### Either side of 512 nodes, with backward", _plain(suites["limit"]))
    if suites["growth"]:
        yield from ("### Ten times the batch, with backward", _plain(suites["growth"]))
    if suites["layers"]:
        yield from ("### Fused layers", layer_tables.render(suites["layers"]))
    if suites["relational"]:
        yield "### Knowledge graphs and heterogeneous graphs, with backward"
        yield layer_tables.render_relational(suites["relational"])
    yield from _model(suites["model"])
    for name, title in PLAIN_SUITES.items():
        if suites[name]:
            yield from (f"### {title}", _plain(suites[name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--results", type=Path, default=ROOT / "bench/results", help="a folder for each machine"
    )
    parser.add_argument("--docs", type=Path, default=ROOT / "bench/results", help="where to write")
    args = parser.parse_args()
    parts = [
        "# Benchmark results",
        "`make report` writes this page. [Benchmarks](../../docs/benchmarks.md) gives the method.",
    ]
    folders = sorted(path for path in args.results.iterdir() if path.is_dir())
    for folder in folders:
        parts += _machine(folder, args.docs)
    _headline(folders, args.docs / "hop.png")
    write_text(args.docs / "README.md", "\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
