"""The `amgn` command. Heavy imports wait inside the commands that need them."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from amgn.errors import UserError
from amgn.utils.command import MAX_COUNT, Command, Group

app = typer.Typer(
    cls=Group,
    help="Answer multi-hop questions with AMGN, and show the evidence.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Data = Annotated[
    str,
    typer.Argument(
        help="JSON, JSON Lines, CSV, Parquet or Arrow, or a hub data set as OWNER/NAME:CONFIG:SPLIT."
    ),
]
Model = Annotated[
    str | None,
    typer.Option(help="@starter (the default), @fast, the --out folder of amgn-train, or a name on the hub."),
]
Precision = Annotated[str, typer.Option(help="The encoders' arithmetic: auto, fp32, bf16, fp16 or int8.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Fractions = Annotated[bool, typer.Option("--json", help="Print fractions as JSON.")]
Aliases = Annotated[Path | None, typer.Option(help="2WikiMultihopQA's id_aliases.json.")]


@app.callback()
def _escape_what_the_terminal_cannot_show() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command(cls=Command)
def ask(
    question: Annotated[
        str, typer.Argument(help="In quotes, or - to read one from each line of standard input.")
    ],
    documents: Annotated[
        list[Path],
        typer.Argument(
            help="Text, Markdown, HTML, CSV, JSON Lines, PDF or Word files, folders of them, or an index."
        ),
    ],
    model: Model = None,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(help="Also write the explanation page here.")] = None,
    precision: Precision = "auto",
    abstain: Annotated[bool, typer.Option(help='Whether a model that can may say "not found".')] = True,
) -> None:
    """Answer a question from your own documents."""
    from amgn.commands.ask import ask_each, ask_one

    if question != "-":
        ask_one(question, documents, model, precision, html, as_json=as_json, abstain=abstain)
    elif html:
        raise UserError("--html writes the page of one question, so it cannot be used with -")
    else:
        ask_each(documents, model, precision, as_json=as_json, abstain=abstain)


@app.command(cls=Command)
def index(
    documents: Annotated[
        list[Path],
        typer.Argument(help="What ask takes, JSON Lines corpora of any size, or HotpotQA's Wikipedia dump."),
    ],
    out: Annotated[Path, typer.Option(help="The index's folder.")],
    prune: Annotated[bool, typer.Option("--prune", help="Remove all else that the index holds.")] = False,
) -> None:
    """Add documents to an index, for ask and predict --corpus. Only files that have changed are read."""
    from amgn.commands.index import index_documents

    index_documents(documents, out, prune=prune)


@app.command(cls=Command)
def explain(
    file: Data,
    id: Annotated[str, typer.Option(help="The question's id, or its position from 0 if it has none.")],
    out: Annotated[Path, typer.Option(help="Where to write the page.")],
    model: Model = None,
    precision: Precision = "auto",
) -> None:
    """Write one question's answer, evidence, chain and attention as an HTML page."""
    from amgn.commands.ask import explain_record

    explain_record(file, id, out, model, precision)


@app.command(cls=Command)
def predict(
    file: Data,
    out: Annotated[Path, typer.Option(help="Where to write the predictions.", dir_okay=False)],
    model: Model = None,
    corpus: Annotated[
        Path | None, typer.Option(help="An index to search, in place of the records' own paragraphs.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=MAX_COUNT, help="Only the first N questions.")
    ] = None,
    batch_size: Annotated[
        int, typer.Option(min=1, max=MAX_COUNT, help="Questions that the reader takes at once.")
    ] = 8,
    precision: Precision = "auto",
    abstain: Annotated[
        bool | None,
        typer.Option(help='Whether it may say "not found". By default, only for data in SQuAD\'s layout.'),
    ] = None,
) -> None:
    """Write answers and supporting facts in the data set's official format. A stopped run resumes."""
    from amgn.commands.predict import predict_file
    from amgn.utils.process import keep_freed_memory

    keep_freed_memory()
    predict_file(
        file,
        out,
        model,
        corpus=corpus,
        precision=precision,
        limit=limit,
        batch_size=batch_size,
        abstain=abstain,
    )


@app.command(cls=Command)
def evaluate(
    predictions: Annotated[Path, typer.Argument(help="A prediction file in the official format.")],
    gold: Data,
    as_json: Fractions = False,
    aliases: Aliases = None,
) -> None:
    """Score predictions by the data set's own rules, overall and by question type."""
    from amgn.commands.score import evaluate_file

    evaluate_file(predictions, gold, aliases, as_json=as_json)


@app.command(cls=Command)
def compare(
    a: Annotated[
        Path,
        typer.Argument(
            help="The baseline: a prediction file, a run's folder, a folder of runs, or a quoted pattern."
        ),
    ],
    b: Annotated[Path, typer.Argument(help="What to compare with it, in the same forms.")],
    gold: Data,
    as_json: Fractions = False,
    aliases: Aliases = None,
) -> None:
    """Give B's scores less A's, with intervals over questions and seeds, overall and by question type."""
    from amgn.commands.score import compare_files

    compare_files(a, b, gold, aliases, as_json=as_json)


@app.command(cls=Command)
def generate(
    files: Annotated[
        list[str], typer.Argument(help="Training data, whose paragraphs the questions compare.")
    ],
    out: Annotated[Path, typer.Option(help="Where to write them, in HotpotQA's layout.", dir_okay=False)],
    count: Annotated[int, typer.Option(min=1, max=MAX_COUNT, help="The most questions.")] = 3_000,
    seed: Annotated[int, typer.Option(min=0, max=MAX_COUNT, help="The same seed gives the same file.")] = 0,
) -> None:
    """Make model-labelled comparison questions to train on."""
    from amgn_train.comparisons.command import generate_file

    generate_file(files, out, count, seed)


@app.command(cls=Command)
def doctor() -> None:
    """Say which kernel backends run here and why not, checking each against the reference."""
    from amgn_kernels.doctor import report

    if not report():
        raise typer.Exit(1)
