"""The study's results: as JSON, as a Markdown table and as a chart."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from amgn.data import metrics
from amgn.data.example import Labels
from amgn.data.submission import DEV_PREDICTIONS, Submission
from amgn.errors import printable
from amgn.utils.atomic import atomic_path, write_text
from amgn_train.study.rows import BASE, Row

Result = dict[str, Any]

_FIGURES = {"f1": "Answer F1", "sp_f1": "Support F1", "joint_f1": "Joint F1"}


def score_rows(runs: Mapping[Row, Sequence[Path]], labels: Mapping[str, Labels]) -> list[Result]:
    """Each row's F1 in percent, and its change in the last of them, from one run's folder for each seed."""
    predicted = {row: [Submission.load(run / DEV_PREDICTIONS) for run in runs[row]] for row in runs}
    results = []
    for row, seeds in predicted.items():
        compared = metrics.compare(predicted[BASE], seeds, labels)
        scores = {key: 100 * compared[key]["b"] for key in _FIGURES if key in compared}
        *_, last = scores  # Without supporting facts, there is only the answer's.
        change = {name: 100 * compared[last][name] for name in ("difference", "low", "high")}
        results.append(
            {
                "name": row.name,
                "set": row.changes,
                "scores": scores,
                "seeds": [100 * metrics.evaluate(seed, labels)[last] for seed in seeds],
                "change": None if row == BASE else change,
                "paper_change": [
                    round(score - row.paper_base, 2) for score in row.paper if last == "joint_f1"
                ],
            }
        )
    return results


def markdown(results: Sequence[Result]) -> str:
    figures = [_FIGURES[key] for key in results[0]["scores"]]
    lines = [["Model", *figures, "Its seeds", "Change (95% interval)", "The paper's change"]]
    lines.append(["---"] * len(lines[0]))
    for result in results:
        change = result["change"]
        lines.append(
            [
                re.sub(r"([\\|<\[*`])", r"\\\1", printable(result["name"])),
                *(f"{score:.1f}" for score in result["scores"].values()),
                ", ".join(f"{score:.1f}" for score in result["seeds"]),
                "{difference:+.1f} ({low:+.1f}, {high:+.1f})".format(**change) if change else "",
                " and ".join(f"{gap:+.1f}" for gap in result["paper_change"]),
            ]
        )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def chart(results: Sequence[Result], questions: int) -> Figure:
    changed = [result for result in results if result["change"]]
    figure = Figure(figsize=(8, 1.4 + 0.28 * len(changed)), layout="constrained")
    panel, places = figure.add_subplot(), range(len(changed))
    gaps, lows, highs = (
        [result["change"][key] for result in changed] for key in ("difference", "low", "high")
    )
    panel.axvline(0, color="grey", linewidth=1)
    panel.hlines(places, lows, highs, color="C3")
    panel.plot(gaps, places, "o", color="C3", label="Here, with its 95% interval")
    theirs = [(gap, at) for at in places for gap in changed[at]["paper_change"]]
    panel.plot([gap for gap, _ in theirs], [at for _, at in theirs], "x", color="C0", label="The paper's")
    panel.set_yticks(places, [result["name"] for result in changed], parse_math=False)
    panel.invert_yaxis()
    *_, last = results[0]["scores"]
    seeds = len(results[0]["seeds"])
    panel.set_xlabel(f"{_FIGURES[last]} less the recipe's, over {seeds} seeds and {questions:,} questions")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def write_results(results: Sequence[Result], questions: int, out: Path) -> None:
    write_text(out / "table.json", json.dumps(results, indent=2) + "\n")
    write_text(out / "table.md", markdown(results))
    with atomic_path(out / "table.png") as partial:
        chart(results, questions).savefig(partial, format="png", dpi=110)
