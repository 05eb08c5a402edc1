"""The C++ backend: one library for each instruction set, and the widest that the processor runs."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from amgn_kernels.backends import BackendUnavailable, abi
from amgn_kernels.buffers import new_hop_outputs
from amgn_kernels.options import Update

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


def _hop(
    function: str,
    nodes: Tensor,
    edges: Tensor,
    updates: Sequence[Update],
    buffers: Sequence[Tensor],
    weight_grads: Sequence[Sequence[Tensor]] = (),
) -> None:
    nodes, edges = nodes.contiguous(), edges.contiguous()
    weights = [[weight.float().contiguous() for weight in update[:2]] for update in updates]
    groups = (abi.Group * len(updates))()
    for u, update in enumerate(updates):
        tensors = (*weights[u], *(grads[u] for grads in weight_grads))
        groups[u] = abi.Group(abi.problem(edges, nodes, update.options), *map(Tensor.data_ptr, tensors))
    pointers = (tensor.data_ptr() if tensor.numel() else None for tensor in (nodes, *buffers))
    call(function, abi.Hop(groups, len(updates), *pointers), nodes.device)


def hop_forward(
    nodes: Tensor, edges: Tensor, updates: Sequence[Update], training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = new_hop_outputs(nodes, len(updates), training)
    _hop("amgn_hop_forward", nodes, edges, updates, outputs)
    return outputs


def hop_backward(
    grad: Tensor, relu_mask: Tensor, states: Tensor, nodes: Tensor, edges: Tensor, updates: Sequence[Update]
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    grad_nodes = nodes.new_empty(nodes.shape)
    scores = [nodes.new_empty(update.score.shape, dtype=torch.float32) for update in updates]
    projs = [nodes.new_empty(update.proj.shape, dtype=torch.float32) for update in updates]
    buffers = grad.contiguous(), relu_mask.contiguous(), states.contiguous(), grad_nodes
    _hop("amgn_hop_backward", nodes, edges, updates, buffers, (scores, projs))
    return grad_nodes, [g.to(nodes.dtype) for g in scores], [g.to(nodes.dtype) for g in projs]


_attention = abi.NativeAttention(call, statistics=False)
attention_forward, attention_backward = _attention.forward, _attention.backward
