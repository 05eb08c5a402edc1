"""The C++ backend: one library for each instruction set, and the widest that the processor runs."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from amgn_kernels.backends import BackendUnavailable, abi
from amgn_kernels.buffers import new_update_outputs
from amgn_kernels.options import Options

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
        return f"its library is missing; reinstall amgn with a C++17 compiler present ({error})"
    return None


def call(function: str, arguments: ctypes.Structure, device: torch.device) -> None:
    """Run an exported `int function(const Arguments*, int threads)`."""
    if getattr(_library(instruction_set()), function)(ctypes.byref(arguments), torch.get_num_threads()):
        raise MemoryError(f"{function} could not allocate its scratch memory")


def _update(function: str, inputs: tuple[Tensor, ...], options: Options, *buffers: Tensor) -> None:
    nodes, edges, score, proj = (tensor.contiguous() for tensor in inputs)
    tensors = (nodes, score.float(), proj.float(), *buffers)
    pointers = (tensor.data_ptr() if tensor.numel() else None for tensor in tensors)
    call(function, abi.Update(abi.problem(edges, nodes, options), *pointers), nodes.device)


def update_forward(
    nodes: Tensor, edges: Tensor, score: Tensor, proj: Tensor, training: bool, options: Options
) -> tuple[Tensor, Tensor]:
    out, fired = new_update_outputs(nodes, training)
    _update("amgn_update_forward", (nodes, edges, score, proj), options, fired, out)
    return out, fired


def update_backward(
    grad: Tensor, fired: Tensor, nodes: Tensor, edges: Tensor, score: Tensor, proj: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    grad_nodes = nodes.new_empty(nodes.shape)
    grad_score, grad_proj = (weight.new_empty(weight.shape, dtype=torch.float32) for weight in (score, proj))
    buffers = fired.contiguous(), grad.contiguous(), grad_nodes, grad_score, grad_proj
    _update("amgn_update_backward", (nodes, edges, score, proj), options, *buffers)
    return grad_nodes, grad_score.to(score.dtype), grad_proj.to(proj.dtype)


_attention = abi.NativeAttention(call, statistics=False)
attention_forward, attention_backward = _attention.forward, _attention.backward
