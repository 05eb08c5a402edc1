"""From a recipe's name, a model to go on from and some changes, to one `Recipe`.

Three layers are merged, and the later wins: the settings of `--init`, the recipe over any that it extends,
and `--set`. A change that the weights of `--init` or of a reused selector cannot follow is refused.
"""

import os
import sys
import tomllib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from amgn.config import ADJUSTABLE, BUILT_IN, JointConfig, describe, gather_rules
from amgn.errors import UserError, printable
from amgn.readers import DEFAULT_READER, READER_TYPES, reader_type
from amgn.saving import checkpoint
from amgn.saving.locate import PACKAGED, locate, run_record
from amgn.saving.model_config import reader_config_type
from amgn.utils.json_text import MAX_NESTING, TOO_DEEP, check_nesting, read_unicode
from amgn_train.recipe import Learning, Recipe, flatten, merge

MAX_RECIPE_BYTES = 100_000
_MAX_DOTS = 1_000  # In one line: tomllib is quadratic in the parts of a dotted key.


def _extend(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Another kind of reader keeps those of the base's settings that it has too."""
    old, new = base.get("reader"), changes.get("reader")
    if isinstance(old, dict) and isinstance(new, dict):
        base = base | {"reader": (old := gather_rules(old))}
        kind = str(new.get("kind"))
        if kind in READER_TYPES and kind != old.get("kind", DEFAULT_READER):
            known = reader_config_type(kind).model_fields
            base = base | {"reader": {key: value for key, value in old.items() if key in known}}
    return merge(base, changes)


def _with_nulls(value: Any) -> Any:
    """Neither TOML nor a command line has a null of its own."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    return None if value == "null" else value


def _parse_toml(text: str, name: str) -> dict[str, Any]:
    try:
        if any(line.count(".") > _MAX_DOTS for line in text.split("\n")):
            raise UserError(f"a line is over the limit of {_MAX_DOTS:,} dots")
        settings = tomllib.loads(text)
        check_nesting(settings)
    except (ValueError, RecursionError) as error:
        cause = TOO_DEEP if isinstance(error, RecursionError) else error
        raise UserError(f"{name} is not a valid TOML recipe: {cause}") from None
    return _with_nulls(settings)


def _read(name: str, *, packaged_only: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    """All of a recipe's settings, and those of them that the user's own file gives."""
    packaged = {file.name.removesuffix(".toml"): file for file in (files("amgn_train") / "recipes").iterdir()}
    if name not in packaged and (packaged_only or not Path(name).is_file()):
        raise UserError(f"no recipe {name!r}: choose {', '.join(sorted(packaged))} or a TOML file")
    text = (
        packaged[name].read_text("utf-8") if name in packaged else read_unicode(Path(name), MAX_RECIPE_BYTES)
    )
    settings = _parse_toml(text, name)
    base = settings.pop("extends", None)
    whole = _extend(_read(str(base), packaged_only=True)[0], settings) if base else settings
    return whole, {} if name in packaged else settings


def _split(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not equals or key.count(".") >= MAX_NESTING:
        raise UserError(f"--set takes KEY=VALUE, got {override!r:.80}")
    return key, text


def _parse_overrides(overrides: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_split, overrides):
        change: Any = _with_nulls(value)
        for part in reversed(key.strip().split(".")):
            change = {part: change}
        before, changes = flatten(changes), merge(changes, change)
        after = flatten(changes)
        for lost in (name for name in before if name not in after or after[name] != before[name]):
            _note(f"--set gives {lost} twice, and the last is used")
    return changes


def _note(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"note: {printable(message)}", file=sys.stderr)


def _with_reused_selector(recipe: Recipe, source: Path, given: set[str]) -> Recipe:
    """It keeps the settings that it was trained with. Only those that are `ADJUSTABLE` can be set."""
    reused, adjustable = checkpoint.load_config(source).selector, recipe.selector.marked(ADJUSTABLE)
    theirs = flatten(run_record(source) | {"selector": reused.model_dump(mode="json")})
    ours = flatten(recipe.identity())
    for key in sorted(given - {f"selector.{key}" for key in adjustable}):
        trains_it = key.startswith(("selector.", "selector_training.")) or key == "negatives"
        if trains_it and (key not in theirs or theirs[key] != ours.get(key)):
            raise UserError(
                f"{key} cannot take effect, because the selector of {recipe.selector_from} is reused as it "
                "was trained. To train one, also set selector_from=null."
            )
    adjusted = recipe.selector.model_fields_set.intersection(adjustable)
    if source in PACKAGED.values():  # Their top_k is for their own readers.
        adjusted.add("top_k")
    selector = reused.model_copy(update=recipe.selector.model_dump(include=adjusted))
    return recipe.model_copy(update={"selector": selector})


def _settings_of(model: Path) -> dict[str, Any]:
    """A finished model's settings, and how it learnt."""
    settings = checkpoint.load_config(model).model_dump(mode="json")
    settings["reader"].pop("calibration", None)  # It holds only for the weights that it was fitted to.
    if settings["reader"].get("abstain") is False:  # The new data decides.
        del settings["reader"]["abstain"]
    learning = {key: value for key, value in run_record(model).items() if key in Learning.model_fields}
    return {"precision": "auto", **learning, **settings}


def _check_built_in(recipe: Recipe, theirs: dict[str, Any]) -> None:
    for name, ours in recipe.encoders.items():
        for key in ("kind", *ours.marked(BUILT_IN)) if theirs[name] and not recipe.reuses(name) else ():
            if key in theirs[name] and getattr(ours, key) != theirs[name][key]:
                raise UserError(
                    f"{name}.{key} cannot change, because --init was built with {theirs[name][key]!r}"
                )


def _with_absolute_folders(recipe: Recipe) -> Recipe:
    """The saved model must find its tagger, and any encoder that it does not hold, from any directory."""
    kind, _, tagger = recipe.graph.mentions.partition(":")
    if tagger and Path(tagger).is_dir():
        graph = recipe.graph.model_copy(update={"mentions": f"{kind}:{Path(tagger).resolve()}"})
        recipe = recipe.model_copy(update={"graph": graph})
    for name, part in recipe.encoders.items():
        if part.keeps_pretrained and Path(part.encoder).is_dir():
            located = part.model_copy(update={"encoder": str(Path(part.encoder).resolve())})
            recipe = recipe.model_copy(update={name: located})
    return recipe


def _note_unused(recipe: Recipe, given: set[str]) -> None:
    for key in sorted(given):
        if key in ("selector.coverage", "selector.screen") and recipe.selector.kind != "two-hop":
            _note(f"{key} has no effect on the selector {recipe.selector.kind}")
        group = key.removeprefix("graph.groups.")
        fixed = key != group and reader_type(recipe.reader.kind).graph_settings(recipe.graph) != recipe.graph
        if fixed or (key.startswith("graph.") and not isinstance(recipe.reader, JointConfig)):
            _note(f"{key} has no effect on the reader {recipe.reader.kind}")
        elif group in recipe.graph.groups and group not in getattr(recipe.reader, "update_order", [group]):
            _note(f"{key} has no effect, because reader.update_order leaves it out")


def load_recipe(
    name: str | None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    train: Sequence[str] = (),
    dev: str | None = None,
    calibrate: Sequence[str] = (),
    init: str | Path | None = None,
) -> Recipe:
    """A packaged recipe or a TOML file, with changes.

    Args:
        overrides: Values by their dotted keys, or a list of KEY=VALUE. The value `null` unsets a key.
        train: Replaces the recipe's training data, and drops its held-out data.
        dev: Replaces its dev data.
        calibrate: Replaces its other data for calibration.
        init: A finished model. The recipe, if there is one, is laid over its settings.
    """
    changes = _parse_overrides(overrides)
    for key, value in {"train": train, "dev": dev, "calibrate": calibrate, "init": init}.items():
        if value and key in changes:
            raise UserError(f"--{key} and --set {key}= are both given. Use only --{key}.")
        changes |= {key: value} if value else {}
    if train:
        changes = {"dev": None, "calibrate": None} | changes
    settings, own = _read(name) if name else ({}, {})
    theirs, source = {}, (settings | changes).get("init")
    if source and isinstance(source, str | Path):
        changes["init"] = locate(source)
        theirs = _settings_of(changes["init"])
    elif not name:
        raise UserError("pass --recipe to train a new model, or --init to go on training one")
    try:
        recipe = Recipe.model_validate(_extend(_extend(theirs, settings), changes))
    except ValidationError as error:
        raise UserError(f"{f'recipe {name}' if name else source}: {describe(error)}") from None
    recipe = _with_absolute_folders(recipe)
    if theirs:
        _check_built_in(recipe, theirs)
    given = set(flatten(merge(own, changes)))
    if recipe.reuses("selector") and (reused := recipe.source("selector")):
        recipe = _with_reused_selector(recipe, reused, given)
    _note_unused(recipe, given)
    return recipe
