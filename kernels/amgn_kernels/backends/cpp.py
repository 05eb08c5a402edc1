"""The C++ backend: one library for each instruction set, and the widest that the processor runs."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from amgn_kernels.backends import BackendUnavailable, abi

CPU = torch.device("cpu")
INSTRUCTION_SETS = ("portable", "avx2", "avx512")

_forced: str | None = None
_library = cache(abi.open_library)


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, the widest last."""
    return INSTRUCTION_SETS[: _library("portable").amgn_instruction_set() + 1]


def instruction_set() -> str:
    return _forced or instruction_sets()[-1]


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Force one instruction set in the whole process, for tests and benchmarks."""
    global _forced
    if name not in instruction_sets():
        raise BackendUnavailable(f"this processor runs {', '.join(instruction_sets())}, not {name}")
    before, _forced = _forced, name
    try:
        yield
    finally:
        _forced = before


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it takes CPU tensors, not {device.type}"
    try:
        _library(instruction_set())
    except OSError as error:
        return f"its library is missing; reinstall with a C++17 compiler present ({error})"
    return None


def call(function: str, arguments: ctypes.Structure, device: torch.device) -> None:
    """Run an exported `int function(const Arguments*, int threads)`."""
    if getattr(_library(instruction_set()), function)(ctypes.byref(arguments), torch.get_num_threads()):
        raise MemoryError(f"{function} could not allocate its scratch memory")
