"""What the training loop needs of an engine."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INITIAL_LOSS_SCALE = 2**10
LOSS_SCALE_WINDOW = 500
FP16_HOPELESS = "the gradients overflow fp16 at any loss scale. Use precision=bf16."


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")


class Engine(Protocol):
    def accumulate(self, batch: Any, loss: Callable[[Any], Tensor]) -> None:
        """Run the model, and add the gradient of `loss` of its output: one pass's share of the mean."""

    def update(self) -> Tensor:
        """After a step's last pass, update the weights.

        Returns:
            The gradient's norm before clipping, the same on every rank. If it is not finite the step is
            lost, and except in fp16 the weights may be too.
        """

    def read(self, moment: str | None) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Each trained parameter, with its whole float32 weight or moment. All ranks call this together."""

    def write(self, moment: str, value: Callable[[nn.Parameter], Tensor]) -> None:
        """Set that moment of each trained parameter to its whole `value`."""

    def scaler_state(self) -> dict[str, float]:
        """The loss `scale`, and the `clean_steps` since an overflow. Empty except in fp16."""

    def load_scaler_state(self, state: dict[str, float]) -> None: ...

    def close(self) -> None:
        """Free the optimizer's memory for the next stage."""
