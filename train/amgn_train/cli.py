"""The `amgn-train` command."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from amgn.errors import exit_on_user_error

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(no_args_is_help=True)
def main(
    recipe: Annotated[
        str,
        typer.Option(
            help="tiny, small, starter, paper, paper-plus, dfgn, qfe, cogqa, decomprc, or a TOML file."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The run's folder; pass it to --model afterwards.")],
    train: Annotated[
        str, typer.Option(help="A data file, or a hub data set as OWNER/NAME:CONFIG:SPLIT.")
    ] = "",
    dev: Annotated[str, typer.Option(help="Scored once training has finished; never trained on.")] = "",
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first N questions of each.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="KEY=VALUE, such as reader.hops=1.")
    ] = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # The deepspeed launcher's.
) -> None:
    """Train the paragraph selector, then the reader. The same command resumes a stopped run."""
    with exit_on_user_error():
        from amgn_train.recipe import load_recipe

        loaded = load_recipe(recipe, settings or [])
        if train:
            loaded = loaded.model_copy(update={"train": train, "dev": None})
        if dev:
            loaded = loaded.model_copy(update={"dev": dev})

        from amgn.memory import keep_freed_memory
        from amgn_train.ranks import join
        from amgn_train.run import run

        keep_freed_memory()
        # DeepSpeed logs to stdout, which is for the scores.
        with redirect_stdout(sys.stderr), join(loaded) as ranks:
            scores = run(loaded, out, limit, ranks)
        if scores and ranks.first:
            print(json.dumps(scores, indent=2))
