"""Cheaper arithmetic for an encoder that only predicts. The layers above it stay in float32."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from amgn.config import EncoderConfig
from amgn.errors import UserError
from amgn_kernels.onednn import int8_product
from amgn_kernels.torch_private import map_tensors

PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_WEIGHT_LEVELS = 63  # AVX2 adds two products in 16 bits, which a full 8 bits on both sides would overflow.


def resolve(precision: str, config: EncoderConfig, device: torch.device) -> str:
    """What "auto" means for this encoder here."""
    if precision not in PRECISIONS:
        raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    if precision == "int8" and (device.type != "cpu" or not torch.backends.mkldnn.is_available()):
        raise UserError("precision int8 needs a CPU, and a build of PyTorch with oneDNN")
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    fast_int8 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
        "AVX"
    )
    return config.cpu_precision if device.type == "cpu" and fast_int8 else "fp32"


class Int8Linear(nn.Module):
    """One scale for each output and for each token, so that no token's rounding depends on its batch."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self._scale = weight.abs().amax(1).clamp(min=1e-12) / _WEIGHT_LEVELS
        levels = (weight / self._scale[:, None]).round()
        self._product = int8_product(levels.to(torch.int8), self._scale)
        self._sums = levels.sum(1) * self._scale
        self._bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        """As `nn.Linear`, from (..., I) to (..., O)."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        step = (high - low).clamp(min=1e-12) / 255
        levels = (rows - (low - step / 2)).div_(step).to(torch.uint8)
        outputs = self._product(levels)
        outputs = torch.addcmul(self._bias, outputs, step, out=outputs).addcmul_(low, self._sums)
        return outputs.view(*inputs.shape[:-1], -1)


def set_precision(encoder: nn.Module, precision: str) -> None:
    """Change a Hugging Face encoder in place. Its outputs remain float32."""
    layers = {name: layer for name, layer in encoder.named_modules() if type(layer) is nn.Linear}
    if precision == "int8":
        for name, layer in layers.items():
            encoder.set_submodule(name, Int8Linear(layer))
    elif precision in _HALVES:
        forward, device = encoder.forward, next(encoder.parameters()).device
        for layer in layers.values():
            layer.to(_HALVES[precision])

        @wraps(forward)
        def in_half(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device.type, _HALVES[precision]):
                return map_tensors(Tensor.float, forward(*args, **kwargs))

        encoder.forward = in_half
