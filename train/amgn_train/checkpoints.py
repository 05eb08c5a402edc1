"""Training checkpoints: one safetensors file of whole float32 tensors, so that any ranks can resume it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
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
        return value.cpu() if self.ranks.is_main else torch.empty(0)

    def _whole(self, name: str, value: Tensor) -> Tensor:
        if isinstance(value, nn.Parameter):
            return self._fetch(name, value, None)
        return (value.float() if value.is_floating_point() else value).cpu()

    def weights(self) -> dict[str, Tensor]:
        """The model's saved state in float32, on the first rank. All ranks call this together."""
        return {name: self._whole(name, value).clone() for name, value in saved_state(self.model).items()}

    def save(self, path: Path, step: int) -> None:
        tensors = {f"{_WEIGHT}/{name}": value for name, value in self.weights().items()}
        tensors |= {name: self._fetch(name, parameter, moment) for name, parameter, moment in self._moments()}
        progress = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "optimizer_steps": step_count(self.optimizer),
            "scaler": self.engine.scaler_state(),
        }
        if self.ranks.is_main:
            save_tensors(path, tensors, {"progress": json.dumps(progress)})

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


def is_whole(path: Path, ranks: Ranks) -> bool:
    """Whether a file of work is there and undamaged. All ranks call this together."""
    whole = ranks.is_main and path.exists()
    if whole:
        try:
            verify_tensors(path)
        except UserError as error:
            ranks.say(printable(f"note: {error}. The work that it held is done again."))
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
