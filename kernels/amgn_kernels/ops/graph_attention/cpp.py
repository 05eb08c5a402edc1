"""graph_attention on the C++ backend. The structs mirror csrc/graph_abi.h."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends import DTYPES
from amgn_kernels.backends.abi import Matrix, fields
from amgn_kernels.backends.cpp import CPU, call
from amgn_kernels.ops.dropout import drop_threshold, keep_scale
from amgn_kernels.ops.graph_attention.arguments import SCORES, Gradients, GraphOptions, Operands
from amgn_kernels.ops.graph_attention.sorted_edges import (
    RECEIVER,
    SENDER,
    SortedEdges,
    check_ends,
    range_error,
)


class EdgeCopy(Structure):
    _fields_ = fields(
        ("edge_index ends", c_void_p), ("rows edges loops senders receivers compare failed", c_int64)
    )


class Grouping(Structure):
    _fields_ = fields(("node other starts order", c_void_p), ("nodes edges", c_int64))


class GraphAttention(Structure):
    _fields_ = fields(
        ("senders receivers", Grouping),
        ("replaced_loops heads key_dim value_dim score by_sender", c_int64),
        ("slope scale", c_double),
        ("drop_threshold", c_int64),
        ("keep_scale", c_double),
        ("seed", c_void_p),
        ("query key value", Matrix),
        ("score_weight edge_bias edge_scale edge_key edge_value edge_type edge_attr", c_void_p),
        ("table_rows edge_dtype", c_int64),
        ("weights out", c_void_p),
        ("grad_out", Matrix),
        ("grad_weights", c_void_p),
        (" ".join(f"grad_{name}" for name in Gradients._fields), c_void_p),
    )


class Edges(SortedEdges):
    def __init__(self, edge_index: Tensor, senders: int, receivers: int, loops: int) -> None:
        super().__init__(edge_index, senders, receivers, loops)
        self.ends = edge_index.new_empty((*edge_index.shape[:-1], self.count), dtype=torch.int32)
        self._groups: dict[int, tuple[Grouping, Tensor]] = {}
        if not self._copy(edge_index, compare=False):
            check_ends(edge_index, senders, receivers)
            raise RuntimeError("edge_index changed while it was being read")

    def is_copy_of(self, edge_index: Tensor) -> bool:
        # Values are compared, because a write through NumPy or `.data` leaves a tensor's version as it was.
        return self._copy(edge_index, compare=True)

    def _copy(self, edge_index: Tensor, *, compare: bool) -> bool:
        edge_index = edge_index.long().contiguous()
        pointers = edge_index.data_ptr(), self.ends.data_ptr()
        arguments = EdgeCopy(
            *pointers, edge_index.ndim, self.count - self.loops, self.loops, *self.nodes, compare
        )
        call("amgn_copy_edges", arguments, CPU)
        return not arguments.failed

    def row(self, end: int) -> int:
        """The address of the senders or of the receivers."""
        return self.ends.data_ptr() + 4 * self.count * (end % self.ends.ndim)

    def grouping(self, end: int, *, needed: bool = True) -> Grouping:
        """The edges by sender or by receiver. They are sorted the first time that this is `needed`."""
        if end in self._groups:
            return self._groups[end][0]
        ends, nodes = (self.row(end), self.row(1 - end)), self.nodes[end]
        if not needed:
            return Grouping(*ends, None, None, nodes, self.count)
        memory = self.ends.new_empty(nodes + 1 + 2 * self.count)
        starts = memory.data_ptr()
        grouping = Grouping(*ends, starts, starts + 4 * (nodes + 1), nodes, self.count)
        call("amgn_group_edges", grouping, CPU)
        return self._groups.setdefault(end, (grouping, memory))[0]  # Another thread may have been first.


class _Call:
    """The arguments of one call, and the converted tensors that they point into."""

    def __init__(self, operands: Operands, edges: Edges, options: GraphOptions, *, backward: bool) -> None:
        self._alive: list[Tensor] = []
        query, key, value, score_weight, edge_bias, edge_key, edge_value, attr, scale, types, seed = operands
        values = self.matrix(value)
        keys = values if key is value else self.matrix(key)
        self.arguments = arguments = GraphAttention(
            edges.grouping(SENDER, needed=backward or options.by_sender),
            edges.grouping(RECEIVER),
            edges.count - edges.loops if options.self_loops == "replace" else 0,
            options.heads,
            key.shape[1] // options.heads,
            value.shape[1] // options.heads,
            SCORES.index(options.score),
            options.by_sender,
            options.slope,
            options.scale,
            drop_threshold(options.dropout),
            keep_scale(options.dropout),
            self.pointer(seed, torch.int64),
            keys if query is key else self.matrix(query),
            keys,
            values,
            self.pointer(score_weight),
            self.pointer(edge_bias),
            self.pointer(scale),
        )
        term = edge_value if edge_key is None else edge_key
        if term is not None:
            if types is not None and (error := range_error("edge_type", types, term.shape[0])):
                raise error
            dtype = term.dtype if types is None and attr is None else torch.float32
            arguments.edge_key = self.pointer(edge_key, dtype)
            arguments.edge_value = (
                arguments.edge_key if edge_value is edge_key else self.pointer(edge_value, dtype)
            )
            arguments.edge_type, arguments.edge_attr = self.pointer(types, torch.int64), self.pointer(attr)
            arguments.table_rows, arguments.edge_dtype = term.shape[0], DTYPES.index(dtype)

    def pointer(self, tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
        if tensor is None:
            return None
        if tensor.dtype != dtype or not tensor.is_contiguous():
            tensor = tensor.to(dtype).contiguous()
            self._alive.append(tensor)
        return tensor.data_ptr()

    def matrix(self, tensor: Tensor) -> Matrix:
        rows, columns = tensor.stride()
        if columns == 1 and tensor.dtype == torch.float32:
            return Matrix(tensor.data_ptr(), rows)
        return Matrix(self.pointer(tensor), tensor.shape[1])


def graph_forward(
    operands: Operands, edges: Any, options: GraphOptions, with_weights: bool
) -> tuple[Tensor, Tensor]:
    value, prepared = operands.value, _Call(operands, edges, options, backward=False)
    out = value.new_empty((edges.nodes[RECEIVER], value.shape[1]), dtype=torch.float32)
    weights = out.new_empty((edges.count, options.heads))
    prepared.arguments.weights, prepared.arguments.out = weights.data_ptr(), out.data_ptr()
    call("amgn_graph_attention_forward", prepared.arguments, CPU)
    return out if value.dtype == torch.float32 else out.to(value.dtype), weights


def graph_backward(
    grad_out: Tensor,
    grad_weights: Tensor | None,
    weights: Tensor,
    operands: Operands,
    edges: Any,
    options: GraphOptions,
    grads: Gradients,
) -> None:
    prepared = _Call(operands, edges, options, backward=True)
    arguments = prepared.arguments
    arguments.weights, arguments.grad_weights = prepared.pointer(weights), prepared.pointer(grad_weights)
    arguments.grad_out = prepared.matrix(grad_out)
    for (name, *_), grad in zip(GraphAttention._fields_[-len(grads) :], grads, strict=True):
        if grad is not None:
            setattr(arguments, name, grad.data_ptr())
    call("amgn_graph_attention_backward", arguments, CPU)
