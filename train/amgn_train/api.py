"""Training from Python. The command calls this too."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from amgn.errors import UserError
from amgn.utils.command import MAX_COUNT


def _sources(given: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(source) for source in ([given] if isinstance(given, str | Path) else given) if source]


def train(
    out: str | Path,
    *,
    recipe: str | Path | None = None,
    init: str | Path | None = None,
    train: str | Path | Sequence[str | Path] = (),
    dev: str | Path | None = None,
    calibrate: str | Path | Sequence[str | Path] = (),
    limit: int | None = None,
    settings: Mapping[str, Any] | Sequence[str] = (),
) -> dict[str, Any] | None:
    """Train a paragraph selector and a reader. The same call resumes a stopped run.

    Args:
        out: The run's folder, which `Pipeline.from_pretrained` then opens.
        recipe: The name of a packaged recipe, or a TOML file.
        init: A finished model, "@starter" or "@fast", to go on training. It needs no recipe.
        train: Data files, or hub data sets as OWNER/NAME:CONFIG:SPLIT.
        dev: Questions that are scored during training, to pick the weights that are saved.
        calibrate: More questions that are not trained on. The confidence is fitted on these and on `dev`.
        limit: Use only this many questions of each source.
        settings: Changes to the recipe, as {"reader.hops": 1} or ["reader.hops=1"].

    Returns:
        The saved model's scores on the dev questions, or None if there are none.

    Raises:
        UserError: A file or a setting is at fault, or training diverged.
    """
    # Deferred, so that `amgn-train --help` does not wait for torch.
    from amgn_train.recipe_loading import load_recipe

    if limit is not None and not 1 <= limit <= MAX_COUNT:
        raise UserError(f"limit must be from 1 to {MAX_COUNT:,}, got {limit}")
    loaded = load_recipe(
        str(recipe) if recipe else None,
        settings,
        train=_sources(train),
        dev=str(dev) if dev else None,
        calibrate=_sources(calibrate),
        init=init,
    )

    from amgn.utils.process import keep_freed_memory
    from amgn_train.ranks import join
    from amgn_train.run import run

    keep_freed_memory(shapes_recur=loaded.frozen)
    with join(loaded) as ranks:
        return run(loaded, Path(out), limit, ranks)
