"""The arguments of `graph_aggregate`, as its backends take them."""

from typing import NamedTuple

import torch
from torch import Tensor

from amgn_kernels.ops.graph_attention.sorted_edges import RECEIVER, SENDER

# Their positions are the C ABI's codes.
REDUCTIONS = ("sum", "mean", "max", "min")
PARTS = ("out", "ties", "value", "relation", "edge_weight")
GRADIENTS = PARTS[2:]  # Also the names of the first operands.


class Operands(NamedTuple):
    value: Tensor  # (batch, senders, width)
    relation: Tensor | None = None  # (batch, types, width)
    edge_weight: Tensor | None = None  # (edges,)
    grad_out: Tensor | None = None  # (batch, receivers, width), for a gradient
    out: Tensor | None = None  # The same in float32, for the ties and gradients of a maximum or minimum


class AggregateOptions(NamedTuple):
    receivers: int
    multiply: bool = True
    reduce: str = "sum"
    reverse: bool = False  # Whether the first row of edge_index holds the receivers.
    share_ties: bool = True  # If not, each message that equals a maximum gets its whole gradient.

    @property
    def is_extreme(self) -> bool:
        return self.reduce in ("max", "min")

    @property
    def ends(self) -> tuple[int, int]:
        """The rows of edge_index that hold the senders and the receivers."""
        return (RECEIVER, SENDER) if self.reverse else (SENDER, RECEIVER)


def node_counts(value: Tensor, options: AggregateOptions) -> tuple[int, int, int]:
    """The numbers of nodes in each row of edge_index, and of self loops to add."""
    senders, receivers = value.shape[1], options.receivers
    return (receivers, senders, 0) if options.reverse else (senders, receivers, 0)


def new_result(part: str, operands: Operands, edges: int, options: AggregateOptions) -> Tensor:
    """The buffer of one of `PARTS`. It is float32, but for a sum or mean, which has the values' dtype."""
    value = operands.value
    if part == "edge_weight":
        return value.new_empty(edges, dtype=torch.float32)
    rows = getattr(operands, part).shape[1] if part in GRADIENTS else options.receivers
    dtype = value.dtype if part == "out" and not options.is_extreme else torch.float32
    return value.new_empty((value.shape[0], rows, value.shape[2]), dtype=dtype)
