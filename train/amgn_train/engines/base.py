"""What the training loop needs of an engine."""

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
    def forward(self, batch: Any) -> Any: ...

    def backward(self, loss: Tensor, *, last: bool) -> None:
        """Add the gradient of this part of the global loss. After the `last` part, update the weights."""

    def read(self, parameter: nn.Parameter, moment: str | None) -> Tensor:
        """The whole float32 weight, or one of its Adam moments. All ranks call this together."""

    def write(self, parameter: nn.Parameter, moment: str | None, value: Tensor) -> None: ...

    def scaler_state(self) -> dict[str, float]:
        """The loss `scale`, and the `clean_steps` since an overflow. Empty except in fp16."""

    def load_scaler_state(self, state: dict[str, float]) -> None: ...

    def close(self) -> None:
        """Free the optimizer's memory for the next stage."""
