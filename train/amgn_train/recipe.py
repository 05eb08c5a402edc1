"""A recipe: the model's settings, and how to train it."""

import os
import sys
import tomllib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from amgn.config import CitingConfig, JointConfig, Large, Positive, Probability, Settings, describe
from amgn.errors import UserError, printable
from amgn.readers import DEFAULT_READER, READER_TYPES, reader_type
from amgn.saving import checkpoint
from amgn.saving.locate import PACKAGED, locate
from amgn.saving.model_config import ModelConfig, reader_config_type
from amgn.utils.json_text import MAX_NESTING, TOO_DEEP, check_nesting, load_object, read_unicode

MAX_RECIPE_BYTES = 100_000
RUN = "run.json"  # A run's record of the settings that it was trained with.

_MAX_FLOAT = 1e38  # Optimizers take their rates in float32.
_MAX_DOTS = 1_000  # In one line: tomllib is quadratic in the parts of a dotted key.
# A trained selector can take other values of these.
_ADJUSTABLE = ("top_k", "coverage", "screen", "cpu_precision")
_BUILT_IN = (
    "kind",
    "encoder",
    "revision",
    "adapter_rank",
    "frozen",
    "attention_dropout",
    "hidden_dropout",
)  # To a trained model.
_TRAINING = (
    "optimizer",
    "weight_decay",
    "max_grad_norm",
    "negatives",
    "borrow",
    "withhold",
    "reader_yes_no",
    "selector_training",
    "judge_training",
    "reader_training",
)


class Schedule(Settings):
    epochs: Large = 8
    batch_size: Large = 32  # Over all ranks.
    learning_rate: float = Field(default=2e-5, gt=0, le=_MAX_FLOAT)
    head_learning_rate: float | None = Field(
        default=None, gt=0, le=_MAX_FLOAT
    )  # For layers that start from random.
    warmup: float = Field(default=0.1, ge=0, le=1)
    max_steps: Large | None = None

    def scaled(self, factor: int) -> Self:
        """With so many times the batch. Adam's noise stays the same if its rates grow by the square root."""
        rates = {key: getattr(self, key) for key in ("learning_rate", "head_learning_rate")}
        rates = {key: rate and rate * factor**0.5 for key, rate in rates.items()}
        return self.model_copy(update={"batch_size": self.batch_size * factor, **rates})


class Runtime(Settings):
    """How a run is executed. These may change when it resumes."""

    # Where these are None or "auto", they follow the device.
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    micro_batch_size: Large | None = None  # The most that a rank takes in one forward pass.
    log_steps: Large | None = None  # Between the times that the host waits for the losses.
    pad_lengths: bool | None = None
    prefetch: bool | None = None
    int8_backward: bool = False  # Through frozen layers.

    compile: bool = False
    cuda_graphs: bool = False
    gradient_checkpointing: bool = False
    zero_stage: int | None = Field(default=None, ge=1, le=3)
    offload_optimizer: bool = False
    deepspeed_config: Path | None = None
    keep_best: bool = True  # The weights that score best on the dev questions, or else the last ones.
    eval_steps: Large | None = None
    checkpoint_minutes: float = Field(default=5.0, gt=0)
    checkpoint_steps: Large | None = None
    keep_checkpoints: Large = 2
    workers: Positive | None = None
    cache_dir: Path | None = None

    @property
    def wants_deepspeed(self) -> bool:
        launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        return launched or bool(self.zero_stage or self.offload_optimizer or self.deepspeed_config)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or ()


class Recipe(ModelConfig, Runtime):
    train: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    dev: str | None = None
    calibrate: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()  # Beside `dev`, for the confidence.
    init: Path | None = None  # The folder of a finished model, whose weights training starts from.
    seed: int = Field(default=0, ge=0, lt=2**32)
    optimizer: Literal["bertadam", "adamw", "apex", "sgd"] = "bertadam"
    weight_decay: float = Field(default=0.01, ge=0, le=_MAX_FLOAT)
    max_grad_norm: float = Field(default=1.0, gt=0)
    batch_scale: Large | Literal["auto"] = 1  # Of every stage. "auto" is the ranks that the run began on.
    negatives: Large | None = None  # Distractors a question for the selector; None is all.
    borrow: bool | None = None  # Distractors for one-paragraph questions. None: if the reader abstains.
    withhold: Probability = 0.0  # The share of questions that the reader gets without their gold paragraphs.
    reader_yes_no: Large | None = None  # About how many yes-or-no questions the reader gets. None is all.
    selector_from: Path | None = None  # A finished model, whose selector is used as it is.
    selector_training: Schedule = Schedule()
    judge_training: Schedule = Schedule()
    reader_training: Schedule = Schedule()

    @property
    def selector_source(self) -> Path | None:
        return PACKAGED.get(str(self.selector_from), self.selector_from)

    @property
    def judge_source(self) -> Path | None:
        """`init`, if that has a judge to go on from."""
        return self.init if self.init and (self.init / "judge").is_dir() else None

    @property
    def frozen(self) -> bool:
        return isinstance(self.reader, JointConfig) and self.reader.frozen

    @property
    def data_seed(self) -> int:
        """For the reader's paragraphs and their order. All seeds share a frozen encoder's states."""
        return 0 if self.frozen else self.seed

    @property
    def borrows(self) -> bool:
        return self.reader.can_abstain if self.borrow is None else self.borrow

    @model_validator(mode="after")
    def _withholds_from_a_reader_that_abstains(self) -> Self:
        if self.withhold and not self.reader.can_abstain:
            raise ValueError("withhold needs reader.abstain=true, which the readers amgn and dfgn have")
        return self

    def for_unanswerable(self) -> Self:
        """This recipe for data with unanswerable questions: the reader abstains, unless told not to."""
        if not isinstance(self.reader, CitingConfig) or "abstain" in self.reader.model_fields_set:
            return self
        return self.model_copy(update={"reader": self.reader.model_copy(update={"abstain": True})})

    def for_ranks(self, count: int, out: Path) -> Self:
        """With `batch_scale` decided. A run in `out` keeps its own, so it can resume on other ranks."""
        if self.batch_scale != "auto":
            return self
        began = load_object(out / RUN).get("batch_scale") if (out / RUN).exists() else None
        return self.model_copy(update={"batch_scale": began if isinstance(began, int) else count})

    def identity(self) -> dict[str, Any]:
        """The settings that decide what is learnt."""
        return self.model_dump(
            mode="json", exclude={*Runtime.model_fields, "train", "dev", "calibrate", "init"}
        )


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if nested else value
    return merged


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values by their dotted keys."""
    flat = {}
    for key, value in settings.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _extend(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Another kind of reader keeps those of the base's settings that it has too."""
    old, new = base.get("reader"), changes.get("reader")
    if isinstance(old, dict) and isinstance(new, dict):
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
    """Its settings replace a packaged recipe's. The user's own take effect, or else must agree with it."""
    reused = checkpoint.load_config(source).selector
    record = load_object(source / RUN) if (source / RUN).exists() else {}
    theirs = flatten(record | {"selector": reused.model_dump(mode="json")})
    ours = flatten(recipe.identity())
    adjusted = recipe.selector.model_fields_set.intersection(_ADJUSTABLE)
    if source in PACKAGED.values():
        adjusted.add("top_k")  # A recipe's reader is sized for its own.
    for key in sorted(given - {f"selector.{key}" for key in adjusted}):
        trains_it = key.startswith(("selector.", "selector_training.")) or key == "negatives"
        if trains_it and (key not in theirs or theirs[key] != ours.get(key)):
            raise UserError(
                f"{key} cannot take effect, because the selector of {recipe.selector_from} is reused as it "
                "was trained. To train one, also set selector_from=null."
            )
    selector = reused.model_copy(update=recipe.selector.model_dump(include=adjusted))
    return recipe.model_copy(update={"selector": selector})


def _settings_of(model: Path) -> dict[str, Any]:
    """A finished model's settings, and how it was trained. With no record, it trains as packaged ones do."""
    config = checkpoint.load_config(model)
    if (model / RUN).exists():
        record = load_object(model / RUN)
    else:
        record = _read("general" if config.judge else "starter")[0] if config.reader.adapter_rank else {}
    training = {key: record[key] for key in _TRAINING if key in record}
    settings = config.model_dump(mode="json")
    settings["reader"].pop("calibration", None)  # It holds only for the weights that it was fitted to.
    if settings["reader"].get("abstain") is False:  # The new data decides.
        del settings["reader"]["abstain"]
    return {"precision": "auto", **training, **settings}


def _check_built_in(recipe: Recipe, theirs: dict[str, Any]) -> None:
    for part, ours in recipe.encoders.items():
        if not theirs[part] or (part == "selector" and recipe.selector_from):
            continue
        for key in _BUILT_IN:
            if getattr(ours, key, None) != theirs[part].get(key):
                raise UserError(
                    f"{part}.{key} cannot change, because --init was built with {theirs[part][key]!r}"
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
    if recipe.selector_source:
        recipe = _with_reused_selector(recipe, recipe.selector_source, given)
    _note_unused(recipe, given)
    return recipe
