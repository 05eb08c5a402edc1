"""What a backend of the bitmask ops provides. A module with these functions is one, and so is an object.

The ops have checked and cast the arguments, and never pass an empty tensor or more than `MAX_NODES` nodes.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from amgn_kernels.ops.hop.arguments import Update
from amgn_kernels.ops.relation_attention.arguments import Options


@runtime_checkable
class Backend(Protocol):
    """The attention alone. With only this, a hop is this attention and torch's matrix products."""

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it cannot run on such tensors, or None if it can."""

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
    """A backend that also fuses the scores and the projections of a whole hop."""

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
