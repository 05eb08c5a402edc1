"""A hop over an edge list in C++, with one call for each update. The struct mirrors csrc/graph_abi.h."""

from array import array
from collections.abc import Sequence
from ctypes import Structure, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from amgn_kernels.backends.abi import fields
from amgn_kernels.backends.cpp import CPU, call
from amgn_kernels.ops.hop.arguments import Update, check_edge_list, places_of


class EdgeUpdate(Structure):
    _fields_ = fields(
        ("edge_index edge_type places", c_void_p),
        ("nodes edges dim types relations", c_int64),
        ("slope", c_double),
        ("x score proj saved_rows saved_scalars saved_indices out grad_score grad_proj", c_void_p),
        ("failed", c_int64),
    )


def _run(way: str, edges: Sequence[Tensor], update: Update, x: Tensor, *buffers: Tensor) -> None:
    relations, (edge_index, edge_type) = update.options.relations, edges
    places = array("i", places_of(relations, max(relations) + 2))
    tensors = x, update.score.contiguous(), update.proj.contiguous(), *buffers
    arguments = EdgeUpdate(
        *(edge_index.data_ptr(), edge_type.data_ptr(), places.buffer_info()[0]),
        *(x.shape[0], edge_type.shape[0], x.shape[1], len(places) - 1, len(relations), update.options.slope),
        *[tensor.data_ptr() for tensor in tensors],
    )
    call(f"amgn_edge_update_{way}", arguments, CPU)
    if arguments.failed:
        check_edge_list(edge_index, edge_type, x.shape[0])
        raise RuntimeError("edge_index changed while it was being read")


def hop_forward(
    x: Tensor, edges: Sequence[Tensor], updates: Sequence[Update], training: bool
) -> tuple[Tensor, list[Tensor]]:
    """The result, and in `training` four tensors an update. `edges` are contiguous int64, `x` float32."""
    x, saved = x.contiguous(), list[Tensor]()
    for update in updates:
        own = (
            x,
            x.new_empty((2, *x.shape)),
            x.new_empty(edges[0].shape),
            x.new_empty(5 + 3 * len(x) + 6 * len(edges[1]), dtype=torch.int32),
        )
        x = x.new_empty(x.shape)
        _run("forward", edges, update, *own, x)
        saved += own if training else ()
    return x, saved


def hop_backward(
    grad: Tensor, edges: Sequence[Tensor], updates: Sequence[Update], saved: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of `x`, and of each update's score weights and projection in turn."""
    grad, grads = grad.clone(memory_format=torch.contiguous_format), list[Tensor]()
    for number, update in reversed(list(enumerate(updates))):
        grads[:0] = grad.new_empty(update.score.shape), grad.new_empty(update.proj.shape)
        _run("backward", edges, update, *saved[4 * number : 4 * number + 4], grad, *grads[:2])
    return [grad, *grads]
