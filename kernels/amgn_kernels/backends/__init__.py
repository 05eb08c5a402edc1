"""Choosing a backend. `protocol` says what one provides, and the built-in ones are imported on first use."""

import importlib
import importlib.util
import warnings
from functools import cache
from typing import Any

import torch

from amgn_kernels.backends.protocol import Backend

MAX_NODES = 512
BACKENDS = ["triton", "cuda", "cpp", "reference"]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # Their positions are the C ABI's codes.

_FASTEST_FIRST = {"cuda": ("triton", "cuda"), "cpu": ("cpp",)}
_registered: dict[str, Backend] = {}


class BackendUnavailable(RuntimeError):
    """A named backend cannot run these inputs."""


def register_backend(name: str, backend: Backend) -> None:
    """Add a backend to `relation_attention`, `group_update` and `hop_update`.

    Args:
        name: What `backend=` calls it. "auto" never chooses it.
        backend: A module or an object with the functions of `protocol.Backend`, or of `HopBackend`.
    """
    if name in ("auto", *BACKENDS):
        raise ValueError(f"there is already a backend named {name!r}")
    if not isinstance(backend, Backend):
        raise TypeError("a backend needs refusal, attention_forward and attention_backward")
    _registered[name] = backend
    BACKENDS.insert(-1, name)


@cache
def load(name: str) -> Any:
    return _registered[name] if name in _registered else importlib.import_module(f"{__name__}.{name}")


@torch.compiler.assume_constant_result
def fuses_hops(name: str) -> bool:
    """Whether the backend is a `HopBackend`."""
    return hasattr(load(name), "hop_forward")


def check_name(name: str) -> None:
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"backend must be 'auto' or one of {tuple(BACKENDS)}, got {name!r}")


def refusal(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the backend cannot run here, or None if it can."""
    if name == "reference":
        return None
    if dtype not in DTYPES:
        return f"it takes float32, float16 and bfloat16, not {dtype}"
    if name == "triton" and importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    return load(name).refusal(device, dtype)


@cache
def _choose(name: str, device: torch.device, dtype: torch.dtype, too_large: bool) -> str:
    check_name(name)
    if name != "auto":
        if too_large and name != "reference":
            raise BackendUnavailable(f"the {name} backend takes at most {MAX_NODES} nodes a graph")
        if reason := refusal(name, device, dtype):
            raise BackendUnavailable(f"the {name} backend cannot run: {reason}")
        return name
    if too_large or dtype not in DTYPES:
        return "reference"
    reasons = []
    for candidate in _FASTEST_FIRST.get(device.type, ()):
        if (reason := refusal(candidate, device, dtype)) is None:
            return candidate
        reasons.append(f"{candidate}: {reason}")
    if reasons:
        warnings.warn(
            f"amgn_kernels is using its slow reference on {device} ({'; '.join(reasons)})", stacklevel=2
        )
    return "reference"


@torch.compiler.assume_constant_result
def choose(name: str, device: torch.device, dtype: torch.dtype, too_large: bool) -> str:
    """The backend that runs. torch.compile decides this once, and does not trace it."""
    return _choose(name, device, dtype, too_large)


def backend_for(device: torch.device | str, dtype: torch.dtype) -> str:
    """What `backend="auto"` runs on graphs of up to `MAX_NODES` nodes."""
    return choose("auto", torch.device(device), dtype, False)
