"""`amgn evaluate` and `amgn compare`: prediction files against their labels."""

import json
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from amgn.data import metrics
from amgn.data.example import Labels
from amgn.data.gold import read_labels, shared_convention
from amgn.data.submission import Submission, prediction_files
from amgn.errors import UserError, printable
from amgn.utils.command import note


def _load(
    paths: Sequence[Path], gold: str, aliases: Path | None
) -> tuple[list[Submission], dict[str, Labels]]:
    """Refuse predictions that are not of these questions, and say on stderr what is not scored as usual."""
    submissions, labels = list(map(Submission.load, paths)), read_labels(gold, aliases)
    convention = shared_convention((label.convention for label in labels.values()), gold)
    supported, notes = {id for id, label in labels.items() if label.facts}, []
    for path, submission in zip(paths, submissions, strict=True):
        if labels.keys().isdisjoint([*submission.answer, *submission.sp]):
            raise UserError(f"no id in {path} is a question of {gold}")
        if supported and submission.sp and (convention == "musique") != (submission.convention == "musique"):
            raise UserError(f"only one of {path} and {gold} is in MuSiQue's format")
        if missing := len((labels.keys() - submission.answer.keys()) | (supported - submission.sp.keys())):
            notes.append(
                f"{missing:,} of {len(labels):,} questions lack a prediction in {path} and score zero"
            )
    if bare := len(labels) - len(supported):
        notes.append(
            f"{bare:,} of {len(labels):,} questions have no supporting facts, and count for the answer alone"
        )
    if supported and convention != "hotpotqa":
        notes.append("joint is answer times support, as in HotpotQA, and not an official figure here")
    for line in notes:
        note(line)
    return submissions, labels


def evaluate_file(predictions: Path, gold: str, aliases: Path | None, *, as_json: bool) -> None:
    """Print the scores, overall and by question type."""
    (submission,), labels = _load([predictions], gold, aliases)
    overall, by_type = metrics.evaluate(submission, labels), metrics.evaluate_by_type(submission, labels)
    if as_json:
        print(json.dumps({**overall, "by_type": by_type}, indent=2))
        return
    table = Table("Questions", "Task", "EM", "F1", "Precision", "Recall")
    for name, scores in [("all", overall), *by_type.items()]:
        for task, prefix in metrics.PREFIXES.items():
            if f"{prefix}em" in scores:
                figures = (f"{100 * scores[prefix + key]:.2f}" for key in metrics.Score._fields)
                table.add_row(Text(printable(name)), task, *figures)
        table.add_section()
    Console().print(table)


def compare_files(a: Path, b: Path, gold: str, aliases: Path | None, *, as_json: bool) -> None:
    """Print how `b` differs from `a`, with paired intervals, overall and by question type."""
    files = prediction_files(a), prediction_files(b)
    runs, labels = _load([*files[0], *files[1]], gold, aliases)
    pair = runs[: len(files[0])], runs[len(files[0]) :]
    if len(runs) > 2:
        note(f"seeds: {len(pair[0])} of A and {len(pair[1])} of B. The intervals cover their spread.")
    groups = metrics.by_type(labels)
    overall = metrics.compare(*pair, labels)
    by_type = {kind: metrics.compare(*pair, some) for kind, some in groups.items()}
    if as_json:
        print(json.dumps({**overall, "by_type": by_type}, indent=2))
        return
    table = Table("Questions", "Figure", "A", "B", "B - A", "95% interval")
    sections = [("all", labels, overall), *((kind, groups[kind], by_type[kind]) for kind in groups)]
    for name, questions, figures in sections:
        for task, prefix in metrics.PREFIXES.items():
            for measure in ("em", "f1") if f"{prefix}em" in figures else ():
                first, second, gap, low, high = (100 * value for value in figures[prefix + measure].values())
                cells = f"{first:.2f}", f"{second:.2f}", f"{gap:+.2f}", f"{low:+.2f} to {high:+.2f}"
                label = Text(f"{printable(name)} ({len(questions):,})")
                table.add_row(label, f"{task} {measure.upper()}", *cells)
        table.add_section()
    Console().print(table)
