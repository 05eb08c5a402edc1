"""Training checkpoints: one safetensors file of whole float32 tensors, so that any ranks can resume it."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from amgn.errors import UserError, printable
from amgn.nn.lora import saved_state
from amgn.saving.checkpoint import FORMAT_VERSION, load_weights, save_tensors, verify_tensors
from amgn_train.engines.base import Engine
from amgn_train.optimizers import MOMENTS, set_step_count, step_count
from amgn_train.ranks import Ranks

_WEIGHT = "weight"


def _copy(value: Tensor) -> Tensor:
    return (value.float() if value.is_floating_point() else value).detach().to("cpu", copy=True)


@dataclass
class TrainingState:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    engine: Engine
    ranks: Ranks
    skipped_steps: int = 0  # By fp16's loss scaling.

    def _moments(self) -> tuple[str, ...]:
        return () if isinstance(self.optimizer, torch.optim.SGD) else MOMENTS

    def _names(self) -> dict[Tensor, str]:
        return {parameter: name for name, parameter in self.model.named_parameters()}

    def _fetch(self, moment: str | None) -> dict[Tensor, Tensor]:
        names, found = self._names(), dict[Tensor, Tensor]()
        for parameter, value in self.engine.read(moment):
            if not value.isfinite().all():
                raise UserError(
                    f"training diverged: {names[parameter]} is not finite. Lower the learning rate."
                )
            found[parameter] = value.to("cpu", copy=True) if self.ranks.is_main else torch.empty(0)
        return found

    def weights(self) -> dict[str, Tensor]:
        """The model's saved state in float32, on the first rank. All ranks call this together."""
        trained, names = self._fetch(None), self._names()

        def whole(name: str, value: Tensor) -> Tensor:
            if value not in trained:
                return _copy(value)
            return trained[value] if name == names[value] else trained[value].clone()  # A shared weight.

        return {name: whole(name, value) for name, value in saved_state(self.model).items()}

    def snapshot(self, step: int) -> tuple[dict[str, Tensor], dict[str, str]]:
        """A checkpoint's tensors and metadata, on the first rank's CPU. All ranks call this together."""
        tensors, names = {f"{_WEIGHT}/{name}": value for name, value in self.weights().items()}, self._names()
        for moment in self._moments():
            tensors |= {f"{moment}/{names[p]}": value for p, value in self._fetch(moment).items()}
        progress = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "optimizer_steps": step_count(self.optimizer),
            "skipped_steps": self.skipped_steps,
            "scaler": self.engine.scaler_state(),
        }
        return tensors, {"progress": json.dumps(progress)}

    def restore(self, path: Path) -> int:
        """Restore the optimizer, after `restore_weights`. Returns the steps done."""
        try:
            with safe_open(path, framework="pt") as file:
                progress = json.loads(file.metadata()["progress"])
                for moment in self._moments():
                    names = {parameter: f"{moment}/{name}" for parameter, name in self._names().items()}
                    self.engine.write(moment, lambda parameter: file.get_tensor(names[parameter]))  # noqa: B023
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged: {error}") from None
        set_step_count(self.optimizer, progress["optimizer_steps"])
        self.skipped_steps = progress.get("skipped_steps", 0)
        if progress["scaler"] and self.engine.scaler_state():
            self.engine.load_scaler_state(progress["scaler"])
        return progress["step"]


def untrained_weights(model: nn.Module) -> dict[str, Tensor]:
    """What `TrainingState.weights` gives, for a model that no engine has taken yet."""
    return {name: _copy(value) for name, value in saved_state(model).items()}


def restore_weights(model: nn.Module, path: Path) -> None:
    load_weights(model, path, f"{_WEIGHT}/")


def load_verified(path: Path) -> dict[str, Tensor]:
    """Weights that have lain on disk while training went on."""
    verify_tensors(path)
    return load_file(path)


def is_whole(path: Path, ranks: Ranks, otherwise: str = "The work that it held is done again.") -> bool:
    """Whether a file of work is there and undamaged. All ranks call this together."""
    whole = ranks.is_main and path.exists()
    if whole:
        try:
            verify_tensors(path)
        except UserError as error:
            ranks.say(printable(f"note: {error}. {otherwise}"))
            path.replace(path.with_suffix(".damaged"))  # Or pruning would count it among those to keep.
            whole = False
    return ranks.gather(whole)[0]


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one stage."""

    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}.safetensors"

    def saved(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob(f"step-{'[0-9]' * 9}.safetensors"))

    def newest(self, ranks: Ranks) -> Path | None:
        """The newest that is whole. All ranks call this together."""
        names = ranks.gather([path.name for path in self.saved()])[0]
        return next((self.folder / n for n in reversed(names) if is_whole(self.folder / n, ranks)), None)

    def prune(self, keep: int) -> None:
        for path in self.saved()[:-keep]:
            path.unlink()


class CheckpointWriter:
    """Writes one checkpoint at a time in the background. Leaving the block waits for the last."""

    def __init__(self, checkpoints: Checkpoints, keep: int) -> None:
        self._checkpoints, self._keep = checkpoints, keep
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def finish(self) -> None:
        """Wait until the last checkpoint is written, and raise its error."""
        if self._writing:
            self._writing.result()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self._writing.result()

    def save(self, state: TrainingState, step: int) -> None:
        """Return once the state is copied. All ranks call this together."""
        self.finish()
        state.ranks.wait()  # Behind a slow disk, the others wait in our group, which is patient.
        snapshot = state.snapshot(step)
        if state.ranks.is_main:
            self._writing = self._thread.submit(self._write, step, *snapshot)
        state.ranks.wait()

    def _write(self, step: int, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        save_tensors(self._checkpoints.path(step), tensors, metadata)
        self._checkpoints.prune(self._keep)
