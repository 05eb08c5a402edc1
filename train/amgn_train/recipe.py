"""A recipe's schema: the model's settings, how it learns, and how the run is executed."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from amgn.config import CitingConfig, JointConfig, Large, Positive, Probability, Settings
from amgn.saving.locate import PACKAGED
from amgn.saving.model_config import ModelConfig

_MAX_FLOAT = 1e38  # Optimizers take their rates in float32.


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


class Learning(Settings):
    """How a model learns. A run that goes on from it with `init` learns in the same way."""

    optimizer: Literal["bertadam", "adamw", "apex", "sgd"] = "bertadam"
    weight_decay: float = Field(default=0.01, ge=0, le=_MAX_FLOAT)
    max_grad_norm: float = Field(default=1.0, gt=0)
    negatives: Large | None = None  # Distractors a question for the selector; None is all.
    borrow: bool | None = None  # Distractors for one-paragraph questions. None: if the reader abstains.
    withhold: Probability = 0.0  # The share of questions that the reader gets without their gold paragraphs.
    reader_yes_no: Large | None = None  # About how many yes-or-no questions the reader gets. None is all.
    selector_training: Schedule = Schedule()
    judge_training: Schedule = Schedule()
    reader_training: Schedule = Schedule()


class Recipe(Runtime, Learning, ModelConfig):
    train: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    dev: str | None = None
    calibrate: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()  # Beside `dev`, for the confidence.
    init: Path | None = None  # The folder of a finished model, whose weights training starts from.
    selector_from: Path | None = None  # A finished model, whose selector is used as it is.
    seed: int = Field(default=0, ge=0, lt=2**32)
    batch_scale: Large | Literal["auto"] = 1  # Of every stage. "auto" is the ranks that the run began on.

    def schedule(self, component: str) -> Schedule:
        return getattr(self, f"{component}_training")

    def reuses(self, component: str) -> bool:
        """Whether that component is taken from its source as it is."""
        return component == "selector" and self.selector_from is not None

    def source(self, component: str) -> Path | None:
        """The finished model whose weights that component starts from, if any."""
        if self.reuses(component):
            return PACKAGED.get(str(self.selector_from), self.selector_from)
        return self.init if self.init and (self.init / component).is_dir() else None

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
