"""A recipe: the model's settings, and how to train it."""

import os
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from amgn.config import Positive, Settings, describe
from amgn.errors import UserError
from amgn.locate import STARTER
from amgn.model_config import ModelConfig, reader_config_type
from amgn.readers import DEFAULT_READER, READERS

_PACKAGED = Path("@starter")


class Schedule(Settings):
    epochs: Positive = 8
    batch_size: Positive = 32  # Over all ranks.
    learning_rate: float = Field(default=2e-5, gt=0)
    head_learning_rate: float | None = Field(default=None, gt=0)  # For layers that start from random.
    warmup: float = Field(default=0.1, ge=0, le=1)
    max_steps: Positive | None = None


class Runtime(Settings):
    """How a run is executed. These may change when it resumes."""

    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    micro_batch_size: Positive = 8  # The most that a rank takes in one forward pass.
    gradient_checkpointing: bool = False
    zero_stage: int | None = Field(default=None, ge=1, le=3)
    offload_optimizer: bool = False
    deepspeed_config: Path | None = None
    checkpoint_steps: Positive = 500
    keep_checkpoints: Positive = 2
    workers: Positive | None = None
    cache_dir: Path | None = None

    @property
    def wants_deepspeed(self) -> bool:
        launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        return launched or bool(self.zero_stage or self.offload_optimizer or self.deepspeed_config)


class Recipe(ModelConfig, Runtime):
    train: str | None = None
    dev: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)
    optimizer: Literal["bertadam", "adamw", "apex", "sgd"] = "bertadam"
    weight_decay: float = Field(default=0.01, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    negatives: Positive | None = None  # Distractors a question for the selector; None is all.
    selector_from: Path | None = None  # A finished model, whose selector is used as it is.
    selector_training: Schedule = Schedule()
    reader_training: Schedule = Schedule()

    @property
    def selector_source(self) -> Path | None:
        return STARTER if self.selector_from == _PACKAGED else self.selector_from

    def identity(self) -> dict[str, Any]:
        """The settings that decide what is learnt."""
        return self.model_dump(mode="json", exclude={*Runtime.model_fields, "train", "dev"})


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if nested else value
    return merged


def _extend(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Another kind of reader keeps those of the base's settings that it has too."""
    reused = base.get("selector_from") == str(_PACKAGED) and "selector_from" not in changes
    if reused and changes.keys() & {"selector", "selector_training", "negatives"}:
        raise UserError(
            "this recipe reuses the starter's selector as it is. To train one, also set selector_from=null."
        )
    old, new = base.get("reader"), changes.get("reader")
    if isinstance(old, dict) and isinstance(new, dict):
        kind = str(new.get("kind"))
        if kind in READERS and kind != old.get("kind", DEFAULT_READER):
            known = reader_config_type(kind).model_fields
            base = base | {"reader": {key: value for key, value in old.items() if key in known}}
    return merge(base, changes)


def _with_nulls(value: Any) -> Any:
    """Neither TOML nor a command line has a null of its own."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    return None if value == "null" else value


def _read(name: str, *, packaged_only: bool = False) -> dict[str, Any]:
    packaged = {file.name.removesuffix(".toml"): file for file in (files("amgn_train") / "recipes").iterdir()}
    if name not in packaged and (packaged_only or not Path(name).is_file()):
        raise UserError(f"no recipe {name!r}: choose {', '.join(sorted(packaged))} or a TOML file")
    try:
        settings = tomllib.loads(packaged.get(name, Path(name)).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{name} is not valid TOML: {error}") from None
    settings = _with_nulls(settings)
    base = settings.pop("extends", None)
    return _extend(_read(str(base), packaged_only=True), settings) if base else settings


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """A packaged recipe or a TOML file, with KEY=VALUE overrides. The value `null` unsets a key."""
    changes: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, got {override!r}")
        change: Any = _with_nulls(text)
        for part in reversed(key.strip().split(".")):
            change = {part: change}
        changes = merge(changes, change)
    try:
        recipe = Recipe.model_validate(_extend(_read(name), changes))
    except ValidationError as error:
        raise UserError(f"recipe {name}: {describe(error)}") from None
    kind, _, tagger = recipe.graph.mentions.partition(":")
    if tagger and Path(tagger).is_dir():  # The saved model must find it from any directory.
        graph = recipe.graph.model_copy(update={"mentions": f"{kind}:{Path(tagger).resolve()}"})
        recipe = recipe.model_copy(update={"graph": graph})
    for name in ("selector", "reader"):
        part = getattr(recipe, name)
        if part.adapter_rank and Path(part.encoder).is_dir():  # Likewise.
            located = part.model_copy(update={"encoder": str(Path(part.encoder).resolve())})
            recipe = recipe.model_copy(update={name: located})
    return recipe
