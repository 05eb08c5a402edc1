"""The `amgn-train` command."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from amgn.errors import UserError
from amgn.utils.command import MAX_COUNT, Command

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(cls=Command, no_args_is_help=True)
def main(
    recipe: Annotated[
        str,
        typer.Option(
            help="tiny, small, starter, paper, paper-plus, dfgn, qfe, cogqa, decomprc, or a TOML file."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The run's folder; pass it to --model afterwards.")],
    train: Annotated[
        list[str] | None,
        typer.Option(help="A data file, or a hub data set as OWNER/NAME:CONFIG:SPLIT. Repeat it for more."),
    ] = None,
    dev: Annotated[
        list[str] | None, typer.Option(help="One file, scored once training has finished; never trained on.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=MAX_COUNT, help="Only the first N questions of each.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="KEY=VALUE, such as reader.hops=1.")
    ] = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # The deepspeed launcher's.
) -> None:
    """Train the paragraph selector, then the reader. The same command resumes a stopped run."""
    from amgn_train.recipe import load_recipe

    if dev and len(dev) > 1:
        raise UserError("--dev takes one file. Score the others with amgn predict and amgn evaluate.")
    sources = [source for source in train or () if source]
    loaded = load_recipe(recipe, settings or [], train=sources, dev=dev[0] if dev else None)

    from amgn.utils.memory import keep_freed_memory
    from amgn_train.ranks import join
    from amgn_train.run import run

    keep_freed_memory()
    # DeepSpeed logs to stdout, which is for the scores.
    with redirect_stdout(sys.stderr), join(loaded) as ranks:
        scores = run(loaded, out, limit, ranks)
    if scores and ranks.is_main:
        print(json.dumps(scores, indent=2))
