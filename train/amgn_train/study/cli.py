"""The `amgn-study` command."""

from pathlib import Path
from typing import Annotated

import typer

from amgn.errors import UserError
from amgn.utils.command import MAX_COUNT, Command
from amgn.utils.process import lasting_imports

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(cls=Command, no_args_is_help=True)
def main(
    out: Annotated[Path, typer.Option(help="The folder of the runs, the table and the chart.")],
    train: Annotated[list[str], typer.Option(help="A data file or a hub data set. Repeat it for more.")],
    dev: Annotated[str, typer.Option(help="The questions that are scored. They choose nothing.")],
    own: Annotated[
        list[str] | None,
        typer.Option("--set", help="One more row: KEY=VALUE, or several in quotes. Repeat it for more rows."),
    ] = None,
    ablations: Annotated[bool, typer.Option(help="Without them, only the recipe and your rows run.")] = True,
    recipe: Annotated[str, typer.Option(help="What the rows change: a recipe or a TOML file.")] = "study",
    seeds: Annotated[int, typer.Option(min=2, max=100, help="Runs of each row.")] = 3,
    limit: Annotated[
        int | None, typer.Option(min=1, max=MAX_COUNT, help="Only the first N questions of each file.")
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(min=1, max=1_000, help="Runs at a time. By default, one for each GPU or core."),
    ] = None,
) -> None:
    """Train the paper's ablations for several seeds, and write their table. The same command resumes."""
    with lasting_imports():  # Deferred, so that --help does not wait for torch.
        from amgn_train.data.questions import Questions
        from amgn_train.recipe_loading import load_recipe
        from amgn_train.study import jobs, rows, table

    chosen = {row.changes: row for row in (rows.ROWS if ablations else [rows.BASE])}
    for row in map(rows.own_row, own or ()):
        chosen.setdefault(row.changes, row)
    if len(chosen) == 1:
        raise UserError("--no-ablations leaves nothing to compare. Add a row with --set.")
    if out.exists() and any(out.iterdir()) and not (out / rows.BASE.folder).is_dir():
        raise UserError(f"{out} is not empty and holds no study. Choose another --out.")
    # Every row and file is checked before any is trained.
    recipes = {row: load_recipe(recipe, row.changes, train=train, dev=dev) for row in chosen.values()}
    scored = Questions(dev, limit, unique_ids=True)
    data = Questions(train, limit, unique_ids=False).digest, scored.digest
    runs = {row: [out / row.folder / f"seed-{seed}" for seed in range(seeds)] for row in recipes}
    planned = [
        jobs.Job(base.model_copy(update={"seed": base.seed + seed, "keep_best": False}), folder, limit, data)
        for row, base in recipes.items()
        for seed, folder in enumerate(runs[row])
    ]
    jobs.train_all(planned, processes or jobs.default_processes())
    results = table.score_rows(runs, {example.id: example.labels for example in scored if example.labels})
    table.write_results(results, len(scored), out)
    print(table.markdown(results), end="")
