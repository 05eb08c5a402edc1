"""Cheaper arithmetic for an encoder that only predicts. The layers above it stay in float32."""

import torch
from torch import Tensor, nn

from amgn.config import EncoderConfig
from amgn.errors import UserError
from amgn_kernels.runtime.onednn import int8_product, packed_product

PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
_WEIGHT_LEVELS = 63  # AVX2 adds two products in 16 bits, which a full 8 bits on both sides would overflow.


def has_bf16(device: torch.device) -> bool:
    """Whether the processor multiplies bf16 itself. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))


def has_onednn(device: torch.device) -> bool:
    """Whether this is an x86 CPU, for which oneDNN has fast products."""
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()


def packs(precision: str, device: torch.device) -> bool:
    """Whether `PackedLinear` runs fast here in this precision."""
    return has_onednn(device) and (precision == "fp32" or (precision == "bf16" and has_bf16(device)))


def resolve(precision: str, config: EncoderConfig, device: torch.device) -> str:
    """What "auto" means for this encoder here."""
    if precision not in PRECISIONS:
        raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    if precision == "int8" and (device.type != "cpu" or not torch.backends.mkldnn.is_available()):
        raise UserError("precision int8 needs a CPU, and a build of PyTorch with oneDNN")
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if has_bf16(device) else "fp16"
    fast = {"int8": has_onednn(device), "bf16": packs("bf16", device)}
    return next(filter(fast.get, config.cpu_precision.split(",")), "fp32")


class PackedLinear(nn.Module):
    """A linear layer whose weight is kept in oneDNN's own layout. It has no gradient."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, *, gelu: bool = False) -> None:
        super().__init__()
        bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        self._dtype, self._product = dtype, packed_product(layer.weight.detach().to(dtype), bias, gelu=gelu)

    def forward(self, inputs: Tensor) -> Tensor:
        """As `nn.Linear`, from (..., I) to (..., O)."""
        return self._product(inputs.to(self._dtype))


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
