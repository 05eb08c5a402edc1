"""The `amgn` command. Heavy imports wait inside the commands that need them."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from amgn.errors import UserError, exit_on_user_error, printable

app = typer.Typer(
    help="Answer multi-hop questions with AMGN, and show the evidence.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_DATA = "JSON, JSON Lines or Parquet file, or a hub data set as OWNER/NAME:CONFIG:SPLIT."


def _refuse_to_replace(out: Path) -> None:
    """Anything but earlier predictions: swapped arguments must not cost the user their data."""
    from amgn.metrics import Submission

    if out.exists() and not out.is_file():
        raise UserError(f"--out must be a regular file, and {out} is not")
    if out.exists() and out.stat().st_size:
        try:
            Submission.load(out)
        except UserError:
            raise UserError(f"{out} exists and is not a prediction file. Choose another --out.") from None


@app.command()
def predict(
    file: Annotated[str, typer.Argument(help=_DATA)],
    out: Annotated[Path, typer.Option(help="Where to write the predictions.", dir_okay=False)],
    model: Annotated[Path, typer.Option(help="The --out folder of a finished amgn-train.")],
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first N questions.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Questions that the reader takes at once.")] = 8,
) -> None:
    """Write answers and supporting facts in HotpotQA's official format."""
    from amgn.atomic import atomic_path
    from amgn.data.dropped import report_dropped
    from amgn.data.example import parse_unlabelled
    from amgn.data.files import read
    from amgn.metrics import Submission
    from amgn.progress import progress

    with exit_on_user_error():
        _refuse_to_replace(out)
        # A first pass finds a bad record now, and not after an hour's work.
        total = sum(1 for _ in read(file, parse_unlabelled, limit=limit))
        from amgn.pipeline import Pipeline

        pipeline = Pipeline.from_pretrained(model)
        with atomic_path(out) as partial, progress("predicting", total) as bar:
            examples = read(file, parse_unlabelled, limit=limit)
            predictions = list(pipeline.predict(examples, batch_size, bar.update))
            answers = {p.id: p.answer for p in predictions}
            partial.write_text(Submission(answers, {p.id: p.supporting_facts for p in predictions}).to_json())
        print(report_dropped(p.dropped for p in predictions), file=sys.stderr)


@app.command()
def evaluate(
    predictions: Annotated[Path, typer.Argument(help="A prediction file in the official format.")],
    gold: Annotated[str, typer.Argument(help=_DATA)],
    as_json: Annotated[bool, typer.Option("--json", help="Print fractions as JSON.")] = False,
) -> None:
    """Score predictions as HotpotQA's official script does, overall and by question type."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from amgn import metrics
    from amgn.data.example import parse_labels
    from amgn.data.files import read

    with exit_on_user_error():
        submission = metrics.Submission.load(predictions)
        labels = dict(read(gold, lambda id, record: (id, parse_labels(record))))
        if labels.keys().isdisjoint([*submission.answer, *submission.sp]):
            raise UserError(f"no id in {predictions} is a question of {gold}")
    if missing := sum(id not in submission.answer or id not in submission.sp for id in labels):
        print(f"{missing:,} of {len(labels):,} questions lack a prediction and score zero", file=sys.stderr)
    overall, by_type = metrics.evaluate(submission, labels), metrics.evaluate_by_type(submission, labels)
    if as_json:
        print(json.dumps({**overall, "by_type": by_type}, indent=2))
        return
    table = Table("Questions", "Task", "EM", "F1", "Precision", "Recall")
    for name, scores in [("all", overall), *by_type.items()]:
        for task, prefix in metrics.PREFIXES.items():
            figures = (f"{100 * scores[prefix + key]:.2f}" for key in metrics.Score._fields)
            table.add_row(Text(printable(name)), task, *figures, end_section=task == "joint")
    Console().print(table)


@app.command()
def doctor() -> None:
    """Say which kernel backends run here and why not, checking each against the reference."""
    from amgn_kernels.doctor import examine, versions

    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    findings = examine()
    for finding in findings:
        print(f"{finding.backend:<10} {finding.status:<12} {finding.detail}")
    if any(finding.status == "FAILED" for finding in findings):
        raise typer.Exit(1)
