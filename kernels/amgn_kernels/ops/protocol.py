"""What a backend provides for each op. A module with these functions is one, and so is an object.

It has `refusal`, and the functions of any of the ops. The ops have checked and cast the arguments, and
never pass an empty tensor, or a bitmask of more than `MAX_NODES` nodes.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from amgn_kernels.ops.graph_aggregate import arguments as aggregate
from amgn_kernels.ops.graph_attention.arguments import Gradients, GraphOptions, Operands
from amgn_kernels.ops.graph_attention.sorted_edges import SortedEdges
from amgn_kernels.ops.hop.arguments import Update
from amgn_kernels.ops.relation_attention.arguments import Options


class Backend(Protocol):
    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it cannot run on such tensors, or None if it can."""


class AttentionBackend(Backend, Protocol):
    """`relation_attention`. With only this, a hop is this attention and torch's matrix products."""

    def attention_forward(
        self,
        receiver: Tensor,
        sender: Tensor,
        values: Tensor,
        edges: Tensor,
        seed: Tensor | None,
        options: Options,
    ) -> Tensor:
        """Compute `reference.relation_attention`.

        Args:
            receiver, sender: (B, H, R, N) float32 scores.
            values: (B, H, N, D) or (B, H, R, N, D).
            edges: (B, N, N) uint8.
            seed: One int64 for dropout, or None without it.

        Returns:
            (B, H, N, D), laid out as `buffers.new_attention_output` does.
        """

    def attention_backward(
        self,
        grad: Tensor,
        receiver: Tensor,
        sender: Tensor,
        values: Tensor,
        edges: Tensor,
        seed: Tensor | None,
        options: Options,
    ) -> tuple[Tensor, ...]:
        """The gradients of `receiver`, `sender` and `values`, laid out as `buffers.new_attention_grads`."""


class HopBackend(Backend, Protocol):
    """A whole hop, with its scores and projections."""

    def hop_forward(
        self, nodes: Tensor, edges: Tensor, updates: Sequence[Update], training: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The (B, N, D) result, the ReLU masks and the states between updates: `buffers.new_hop_outputs`."""

    def hop_backward(
        self,
        grad: Tensor,
        relu_mask: Tensor,
        states: Tensor,
        nodes: Tensor,
        edges: Tensor,
        updates: Sequence[Update],
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The gradients of the nodes, of each score weight and of each projection."""


class GraphBackend(Backend, Protocol):
    """`graph_attention`, and with it the fused layers and the bitmask ops past `MAX_NODES` nodes."""

    def graph_forward(
        self, operands: Operands, edges: SortedEdges, options: GraphOptions, with_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Compute `reference.graph_attention(operands, edges.ends, edges.loops, options)`.

        Args:
            operands: The op's tensors, with heads and channels in one axis. The values in `edge_type` have
                not been checked.
            edges: `ends` is (2, count) int32 and in range. Its last `loops` columns are added self loops.
            with_weights: Whether the weights are needed. Without it, they may be None.

        Returns:
            The (receivers, width) result in the values' dtype, and the (count, heads) float32 weights.
        """

    def graph_backward(
        self,
        grad_out: Tensor,
        grad_weights: Tensor | None,
        weights: Tensor,
        operands: Operands,
        edges: SortedEdges,
        options: GraphOptions,
        grads: Gradients,
    ) -> None:
        """Fill each of `grads` that is not None. Operands that are one tensor share one, for their sum."""


class AggregateBackend(Backend, Protocol):
    """`graph_aggregate`, and with it the fused layers that have no softmax."""

    def aggregate_pass(
        self,
        part: str,
        result: Tensor,
        operands: aggregate.Operands,
        edges: SortedEdges,
        types: SortedEdges | None,
        options: aggregate.AggregateOptions,
    ) -> None:
        """Fill `result` with one part of the work, which `ops/graph_aggregate/reference.py` defines.

        Args:
            part: "out" for the op's result, or the name of the operand whose gradient is wanted. Each message
                that equals `operands.out` takes the whole of `operands.grad_out`, and "ties" counts them.
            edges, types: Their `ends` are the (2, count) edge_index and the (count,) edge_type, in range.
        """
