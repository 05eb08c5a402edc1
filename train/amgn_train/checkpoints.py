"""Training checkpoints: one safetensors file of whole float32 tensors, so that any ranks can resume it."""

import json
from collections.abc import Iterator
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


@dataclass
class TrainingState:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    engine: Engine
    ranks: Ranks

    def _moments(self) -> Iterator[tuple[str, nn.Parameter, str]]:
        for moment in () if isinstance(self.optimizer, torch.optim.SGD) else MOMENTS:
            for name, parameter in self.model.named_parameters():
                if parameter.requires_grad:
                    yield f"{moment}/{name}", parameter, moment

    def _fetch(self, name: str, parameter: nn.Parameter, moment: str | None) -> Tensor:
        value = self.engine.read(parameter, moment)
        if not value.isfinite().all():
            raise UserError(f"training diverged: {name} is not finite. Lower the learning rate.")
        return value.to("cpu", copy=True) if self.ranks.is_main else torch.empty(0)

    def _whole(self, name: str, value: Tensor) -> Tensor:
        if isinstance(value, nn.Parameter):
            return self._fetch(name, value, None)
        return (value.float() if value.is_floating_point() else value).to("cpu", copy=True)

    def weights(self) -> dict[str, Tensor]:
        """The model's saved state in float32, on the first rank. All ranks call this together."""
        return {name: self._whole(name, value) for name, value in saved_state(self.model).items()}

    def snapshot(self, step: int) -> tuple[dict[str, Tensor], dict[str, str]]:
        """A checkpoint's tensors and metadata, on the first rank's CPU. All ranks call this together."""
        tensors = {f"{_WEIGHT}/{name}": value for name, value in self.weights().items()}
        tensors |= {name: self._fetch(name, parameter, moment) for name, parameter, moment in self._moments()}
        progress = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "optimizer_steps": step_count(self.optimizer),
            "scaler": self.engine.scaler_state(),
        }
        return tensors, {"progress": json.dumps(progress)}

    def restore(self, path: Path) -> int:
        """Restore the optimizer, after `restore_weights`. Returns the steps done."""
        try:
            with safe_open(path, framework="pt") as file:
                progress = json.loads(file.metadata()["progress"])
                for name, parameter, moment in self._moments():
                    self.engine.write(parameter, moment, file.get_tensor(name))
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged: {error}") from None
        set_step_count(self.optimizer, progress["optimizer_steps"])
        if progress["scaler"] and self.engine.scaler_state():
            self.engine.load_scaler_state(progress["scaler"])
        return progress["step"]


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
        return sorted(self.folder.glob("step-*.safetensors"))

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

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._thread.shutdown()
        if failure is None:
            self.check()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self._writing.result()

    def save(self, state: TrainingState, step: int) -> None:
        """Return once the state is copied. All ranks call this together."""
        if self._writing:
            self._writing.result()
        state.ranks.wait()  # Behind a slow disk, the others wait in our group, which is patient.
        snapshot = state.snapshot(step)
        if state.ranks.is_main:
            self._writing = self._thread.submit(self._write, step, *snapshot)
        state.ranks.wait()

    def _write(self, step: int, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        save_tensors(self._checkpoints.path(step), tensors, metadata)
        self._checkpoints.prune(self._keep)
