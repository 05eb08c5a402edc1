"""The `amgn-train` command."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from amgn.errors import UserError
from amgn.utils.command import MAX_COUNT, Command
from amgn.utils.process import lasting_imports
from amgn_train import api

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(cls=Command, no_args_is_help=True)
def main(
    out: Annotated[Path, typer.Option(help="The run's folder; pass it to --model afterwards.")],
    recipe: Annotated[
        str | None,
        typer.Option(
            help="tiny, small, starter, general, fast, study, paper, paper-plus, paper-fast, dfgn, qfe, "
            "cogqa, decomprc, or a TOML file."
        ),
    ] = None,
    init: Annotated[
        str | None,
        typer.Option(help="A finished model, @starter or @fast, to go on from. It needs no recipe."),
    ] = None,
    train: Annotated[
        list[str] | None,
        typer.Option(help="A data file, or a hub data set as OWNER/NAME:CONFIG:SPLIT. Repeat it for more."),
    ] = None,
    dev: Annotated[
        list[str] | None,
        typer.Option(help="One file, scored during training to pick the weights that are saved."),
    ] = None,
    calibrate: Annotated[
        list[str] | None,
        typer.Option(
            help="More held-out questions to fit the confidence on, beside --dev. Repeat it for more."
        ),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=MAX_COUNT, help="Only the first N questions of each.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="KEY=VALUE, such as reader.hops=1.")
    ] = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # The deepspeed launcher's.
) -> None:
    """Train the paragraph selector, any judge, then the reader. The same command resumes a stopped run."""
    if dev and len(dev) > 1:
        raise UserError("--dev takes one file. Score the others with amgn predict and amgn evaluate.")
    with lasting_imports():
        import amgn_train.run  # noqa: F401
    # DeepSpeed logs to stdout, which is for the scores.
    with redirect_stdout(sys.stderr):
        scores = api.train(
            out,
            recipe=recipe,
            init=init,
            train=train or (),
            dev=dev[0] if dev else None,
            calibrate=calibrate or (),
            limit=limit,
            settings=settings or (),
        )
    if scores and os.environ.get("RANK", "0") == "0":
        print(json.dumps(scores, indent=2))
