"""graph_aggregate on the C++ backend. The structs mirror csrc/graph_abi.h."""

from ctypes import Structure, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends.abi import fields
from amgn_kernels.backends.cpp import CPU, call
from amgn_kernels.ops.graph_aggregate.arguments import PARTS, REDUCTIONS, AggregateOptions, Operands
from amgn_kernels.ops.graph_attention.cpp import Edges, Grouping
from amgn_kernels.runtime.arguments import cast, unit_stride

__all__ = ["Edges", "aggregate_pass"]


class Planes(Structure):
    _fields_ = fields(("data", c_void_p), ("plane_stride row_stride", c_int64))


class GraphAggregate(Structure):
    _fields_ = fields(
        ("part reduce multiply planes width edges", c_int64),
        ("own", Grouping),
        ("sender receiver type receiver_starts edge_weight", c_void_p),
        ("value relation grad_out out", Planes),
        ("result", c_void_p),
    )


def aggregate_pass(
    part: str, result: Tensor, operands: Operands, edges: Any, types: Any, options: AggregateOptions
) -> None:
    value, relation, weight, grad_out, out = (
        None if tensor is None else unit_stride(cast(tensor, torch.float32)) for tensor in operands
    )
    sender, receiver = options.ends
    if part == "relation":
        own = types.grouping(0)
    else:
        own = edges.grouping(sender if part == "value" else receiver, needed=part != "edge_weight")
    wide = result if result.dtype == torch.float32 else result.new_empty(result.shape, dtype=torch.float32)
    arguments = GraphAggregate(
        PARTS.index(part),
        REDUCTIONS.index(options.reduce),
        options.multiply,
        operands.value.shape[0],
        operands.value.shape[2],
        edges.count,
        own,
        edges.row(sender),
        edges.row(receiver),
        None if types is None else types.row(0),
        edges.grouping(receiver).starts if options.reduce == "mean" else None,
        None if weight is None else weight.data_ptr(),
        *[() if t is None else (t.data_ptr(), *t.stride()[:2]) for t in (value, relation, grad_out, out)],
        wide.data_ptr(),
    )
    call("amgn_graph_aggregate", arguments, CPU)
    if wide is not result:
        result.copy_(wide)
