"""`relation_attention` on the C++ and CUDA libraries, which share its structs in csrc/abi.h."""

from ctypes import Structure, c_float, c_int32, c_int64, c_uint32, c_void_p
from types import ModuleType
from typing import Any

from torch import Tensor

from amgn_kernels.backends import DTYPES
from amgn_kernels.backends.abi import fields
from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.ops.relation_attention.buffers import new_attention_grads, new_attention_output, row_strides
from amgn_kernels.runtime.arguments import unit_stride


class Problem(Structure):
    _fields_ = fields(
        ("edges", c_void_p),
        ("graphs nodes dim relations packed_relations dtype", c_int32),
        ("slope", c_float),
    )


class Rows(Structure):
    _fields_ = fields(("data", c_void_p), ("graph head relation node", c_int64))


class Attention(Structure):
    _fields_ = fields(
        ("problem", Problem),
        ("heads value_planes by_sender", c_int32),
        ("drop_threshold", c_uint32),
        ("keep_scale", c_float),
        ("seed receiver_score sender_score", c_void_p),
        ("values out grad_values", Rows),
        ("grad_receiver_score grad_sender_score statistics", c_void_p),
    )


def problem(edges: Tensor, features: Tensor, options: Options) -> Problem:
    return Problem(
        edges.data_ptr(),
        *edges.shape[:2],
        features.shape[-1],
        len(options.relations),
        options.packed_relations,
        DTYPES.index(features.dtype),
        options.slope,
    )


def _rows(tensor: Tensor) -> Rows:
    return Rows(tensor.data_ptr(), *row_strides(tensor))


class NativeAttention:
    """relation_attention on a module with `call(function name, arguments, device)`."""

    def __init__(self, library: ModuleType, *, statistics: bool) -> None:
        self._library, self._statistics = library, statistics

    def forward(
        self,
        receiver: Tensor,
        sender: Tensor,
        values: Tensor,
        edges: Tensor,
        seed: Tensor | None,
        options: Options,
    ) -> Tensor:
        out = new_attention_output(values)
        self._run("amgn_attention_forward", receiver, sender, values, edges, seed, options, out=_rows(out))
        return out

    def backward(
        self, grad: Tensor, receiver: Tensor, sender: Tensor, values: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        grad = unit_stride(grad)
        grads = new_attention_grads(receiver, values)
        self._run(
            "amgn_attention_backward",
            receiver,
            sender,
            values,
            *rest,
            out=_rows(grad),
            grad_receiver_score=grads[0].data_ptr(),
            grad_sender_score=grads[1].data_ptr(),
            grad_values=_rows(grads[2]),
        )
        return grads

    def _run(
        self,
        function: str,
        receiver: Tensor,
        sender: Tensor,
        values: Tensor,
        edges: Tensor,
        seed: Tensor | None,
        options: Options,
        **outputs: Any,
    ) -> None:
        receiver, sender, edges = receiver.contiguous(), sender.contiguous(), edges.contiguous()
        values = unit_stride(values)
        graphs, heads, relations, nodes = receiver.shape
        statistics = receiver.new_empty(3 * self._statistics, graphs, heads, nodes)
        arguments = Attention(
            problem=problem(edges, values, options),
            heads=heads,
            value_planes=relations if values.ndim == 5 else 1,
            by_sender=options.by_sender,
            drop_threshold=options.drop_threshold,
            keep_scale=options.keep_scale,
            seed=None if seed is None else seed.data_ptr(),
            receiver_score=receiver.data_ptr(),
            sender_score=sender.data_ptr(),
            values=_rows(values),
            statistics=statistics.data_ptr(),
            **outputs,
        )
        self._library.call(function, arguments, values.device)
