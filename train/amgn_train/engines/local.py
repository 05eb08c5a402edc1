"""The engine for one device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from amgn_train.engines.base import INITIAL_LOSS_SCALE, LOSS_SCALE_WINDOW, autocast
from amgn_train.recipe import Recipe


class LocalEngine:
    """Float32 weights under autocast."""

    def __init__(self, model: nn.Module, optimizer: Any, recipe: Recipe, device: torch.device) -> None:
        self._model, self._optimizer, self._recipe, self._device = model, optimizer, recipe, device
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._scaler = torch.amp.GradScaler(
            device.type,
            INITIAL_LOSS_SCALE,
            growth_interval=LOSS_SCALE_WINDOW,
            enabled=recipe.precision == "fp16",
        )

    def accumulate(self, batch: Any, loss: Callable[[Any], Tensor]) -> None:
        with autocast(self._device, self._recipe.precision):
            output = self._model(batch)
        self._scaler.scale(loss(output)).backward()

    def update(self) -> Tensor:
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.clip_grad_norm_(self._trained, self._recipe.max_grad_norm, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return norm

    def read(self, moment: str | None) -> Iterator[tuple[nn.Parameter, Tensor]]:
        for parameter in self._trained:
            if moment is None:
                yield parameter, parameter.detach()
            else:  # One that has had no gradient has no state.
                state = self._optimizer.state[parameter]
                yield parameter, state[moment] if state else torch.zeros_like(parameter)

    def write(self, moment: str, value: Callable[[nn.Parameter], Tensor]) -> None:
        for parameter, held in self.read(moment):
            held.copy_(value(parameter))

    def scaler_state(self) -> dict[str, float]:
        state = self._scaler.state_dict()
        return {"scale": state["scale"], "clean_steps": state["_growth_tracker"]} if state else {}

    def load_scaler_state(self, state: dict[str, float]) -> None:
        changes = {"scale": state["scale"], "_growth_tracker": int(state["clean_steps"]) % LOSS_SCALE_WINDOW}
        self._scaler.load_state_dict(self._scaler.state_dict() | changes)

    def close(self) -> None:
        self._optimizer.state.clear()
