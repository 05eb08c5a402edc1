"""What fused layers need around their attention, on the C++ backend. The structs mirror csrc/graph_abi.h."""

from collections.abc import Sequence
from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from amgn_kernels.backends.abi import fields
from amgn_kernels.backends.cpp import call
from amgn_kernels.backends.cpp_graph import CPU, Matrix
from amgn_kernels.buffers import unit_stride

MAX_LAYERS = 4


class Linear(Structure):
    _fields_ = fields(
        ("outputs", c_int64),
        ("weight bias out", c_void_p),
        ("grad_out", Matrix),
        ("grad_weight grad_bias", c_void_p),
    )


class Projection(Structure):
    _fields_ = fields(
        ("x", Matrix), ("grad_x", c_void_p), ("rows inputs layers", c_int64), ("layer", Linear * MAX_LAYERS)
    )


class Adjacency(Structure):
    _fields_ = fields(
        ("entries", c_void_p),
        ("graphs nodes is_float positive_only", c_int64),
        ("bits edge_index", c_void_p),
        ("edges", c_int64),
    )


def _pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def project_forward(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """`F.linear` of the (rows, inputs) `x` with each float32 weight and bias. No weight is empty."""
    x, weights = unit_stride(x), [weight.contiguous() for weight in weights]
    biases = [bias if bias is None else bias.contiguous() for bias in biases]
    rows, inputs = x.shape
    outs = [x.new_empty((rows, weight.shape[0])) for weight in weights]
    layers = [
        (out.shape[1], weight.data_ptr(), _pointer(bias), out.data_ptr())
        for weight, bias, out in zip(weights, biases, outs, strict=True)
    ]
    call(
        "amgn_project_forward",
        Projection((x.data_ptr(), x.stride(0)), None, rows, inputs, len(outs), tuple(layers)),
        CPU,
    )
    return outs


def project_backward(
    upstream: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> None:
    """Fill `grads`, which are for x, then for each weight, and then for each bias."""
    x, weights = unit_stride(x), [weight.contiguous() for weight in weights]
    upstream, count = [unit_stride(grad) for grad in upstream], len(weights)
    for_x, *pointers = map(_pointer, grads)
    layers = [
        (
            weight.shape[0],
            weight.data_ptr(),
            None,
            None,
            (grad.data_ptr(), grad.stride(0)),
            *pointers[k::count],
        )
        for k, (weight, grad) in enumerate(zip(weights, upstream, strict=True))
    ]
    call(
        "amgn_project_backward",
        Projection((x.data_ptr(), x.stride(0)), for_x, *x.shape, count, tuple(layers)),
        CPU,
    )


class ListedAdjacency:
    """The edges of a (graphs, nodes, nodes) adjacency, which are counted at once and listed on request.

    One (nodes, nodes) matrix may stand for all graphs.
    """

    def __init__(self, adj: Tensor, graphs: int, *, positive_only: bool) -> None:
        if adj.dtype not in (torch.float32, torch.bool, torch.uint8):
            adj = adj > 0 if positive_only else adj != 0
        adj, matrices = adj.contiguous(), adj.shape[0] if adj.ndim == 3 else 1
        self._copies = graphs if matrices == 1 else 1
        self._bits = adj.new_empty(adj.numel() // 64 + 1, dtype=torch.int64)
        self._arguments = Adjacency(
            adj.data_ptr(),
            matrices,
            adj.shape[-1],
            adj.dtype == torch.float32,
            positive_only,
            self._bits.data_ptr(),
        )
        call("amgn_mark_edges", self._arguments, CPU)
        self.edges: int = self._arguments.edges * self._copies

    def edge_index(self) -> Tensor:
        """(2, edges), with the nodes of all graphs numbered in turn."""
        edge_index = self._bits.new_empty((2, self._arguments.edges))
        self._arguments.edge_index = edge_index.data_ptr()
        call("amgn_list_edges", self._arguments, CPU)
        if self._copies == 1:
            return edge_index
        starts = torch.arange(self._copies, device=CPU) * self._arguments.nodes
        return (edge_index[:, None] + starts[:, None]).flatten(1)
