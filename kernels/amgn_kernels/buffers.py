"""The layouts of the ops' results, which every backend and the tracing stand-ins share."""

import torch
from torch import Tensor


def unit_stride(tensor: Tensor) -> Tensor:
    """The kernels take any strides but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def row_strides(tensor: Tensor) -> tuple[int, ...]:
    """(graph, head, relation, node) strides of a (B, H, N, D) or (B, H, R, N, D) tensor."""
    strides = tensor.stride()
    return *strides[:2], strides[2] if tensor.ndim == 5 else 0, strides[-2]


def new_hop_outputs(nodes: Tensor, updates: int, training: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and what the backward pass of G updates needs, which is empty for inference.

    `relu_mask` has G planes with a byte for each unit, and `states` G - 1 planes with the input of each
    update after the first. A plane is a flat (B, N, D), padded so that the next starts at a multiple of 16
    bytes. Only the rows that have an edge in that update are sure to be written.
    """
    plane = (nodes.numel() + 15) // 16 * 16
    relu_mask = nodes.new_empty(updates if training else 0, plane, dtype=torch.uint8)
    return nodes.new_empty(nodes.shape), relu_mask, nodes.new_empty(updates - 1 if training else 0, plane)


def new_attention_output(values: Tensor) -> Tensor:
    """(B, H, N, D), stored as (B, N, H, D) so that joining the heads is free."""
    graphs, heads, *_, nodes, dim = values.shape
    return values.new_empty(graphs, nodes, heads, dim).transpose(1, 2)


def new_attention_grads(score: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values' gradient is stored with its nodes outermost, as a linear layer makes values."""
    graphs, *planes, nodes, dim = values.shape
    grad_values = values.new_empty(graphs, nodes, *reversed(planes), dim)
    return score.new_empty(score.shape), score.new_empty(score.shape), grad_values.transpose(1, -2)
