"""Choosing a backend, and loading its libraries. Its kernels lie in each op's folder."""

import importlib
import importlib.util
import warnings
from functools import cache
from typing import Any

import torch

BACKENDS = ["triton", "cuda", "cpp", "reference"]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # Their positions are the C ABI's codes.

# Each op, and its functions in a backend.
_FUNCTIONS = {
    "relation_attention": ("attention_forward", "attention_backward"),
    "hop": ("hop_forward", "hop_backward"),
    "graph_attention": ("graph_forward", "graph_backward"),
    "graph_aggregate": ("aggregate_pass",),
}
_FASTEST_FIRST = {"cuda": ("triton", "cuda"), "cpu": ("cpp",)}
_registered: dict[str, Any] = {}


class BackendUnavailable(RuntimeError):
    """A named backend cannot run these inputs."""


def register_backend(name: str, backend: Any) -> None:
    """Add a backend to any of the ops.

    Args:
        name: What `backend=` calls it. "auto" never chooses it.
        backend: A module or an object with the functions of one or more protocols in `ops/protocol.py`.
    """
    if name in ("auto", *BACKENDS):
        raise ValueError(f"there is already a backend named {name!r}")
    if not hasattr(backend, "refusal") or not any(_provides(backend, op) for op in _FUNCTIONS):
        pairs = ", or ".join(" and ".join(names) for names in _FUNCTIONS.values())
        raise TypeError(f"a backend needs refusal, with {pairs}")
    _registered[name] = backend
    BACKENDS.insert(-1, name)


def _provides(backend: Any, op: str) -> bool:
    return all(hasattr(backend, name) for name in _FUNCTIONS[op])


@cache
def load(name: str) -> Any:
    return _registered[name] if name in _registered else importlib.import_module(f"{__name__}.{name}")


@cache
def kernels(name: str, op: str) -> Any:
    """The module or object that has this backend's functions for the op, or None if it has none."""
    if name in _registered:
        return _registered[name] if _provides(_registered[name], op) else None
    module = f"amgn_kernels.ops.{op}.{name}"
    return importlib.import_module(module) if importlib.util.find_spec(module) else None


@torch.compiler.assume_constant_result
def serves(name: str, op: str) -> bool:
    """Whether the backend has kernels for the op."""
    return kernels(name, op) is not None


def require(name: str, op: str) -> None:
    """Raise BackendUnavailable unless the backend has kernels for the op."""
    if not serves(name, op):
        raise BackendUnavailable(f"the {name} backend has no {op}; use triton on a GPU, or cpp on a CPU")


def check_name(name: str) -> None:
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"backend must be 'auto' or one of {tuple(BACKENDS)}, got {name!r}")


def missing_triton() -> str | None:
    """Why Triton's kernels cannot be imported, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    version = importlib.import_module("triton").__version__
    if tuple(map(int, version.split(".")[:2])) < (3, 6):
        return f"it needs Triton 3.6 or later, and this is {version}"
    return None


def refusal(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the backend cannot run here, or None if it can."""
    if name == "reference":
        return None
    if dtype not in DTYPES:
        return f"it takes float32, float16 and bfloat16, not {dtype}"
    return (name == "triton" and missing_triton()) or load(name).refusal(device, dtype)


@cache
def _choose(name: str, device: torch.device, dtype: torch.dtype) -> str:
    check_name(name)
    if name != "auto":
        if reason := refusal(name, device, dtype):
            raise BackendUnavailable(f"the {name} backend cannot run: {reason}")
        return name
    if dtype not in DTYPES:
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
def choose(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that runs. torch.compile decides this once, and does not trace it."""
    return _choose(name, device, dtype)


def backend_for(device: torch.device | str, dtype: torch.dtype) -> str:
    """What `backend="auto"` runs on tensors of this device and dtype."""
    return choose("auto", torch.device(device), dtype)
