"""A hop on the C++ backend. The structs mirror csrc/abi.h."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, c_int32, c_void_p

import torch
from torch import Tensor

from amgn_kernels.backends import cpp
from amgn_kernels.backends.abi import fields
from amgn_kernels.ops.hop.arguments import Update, new_hop_outputs
from amgn_kernels.ops.relation_attention.native import Problem, problem

MOST_NODES = 4096  # A graph's links are counted in 32 bits, and a thread reserves scratch for its pairs.


class Group(Structure):
    _fields_ = fields(
        ("problem", Problem), ("score_weight proj_weight grad_score_weight grad_proj_weight", c_void_p)
    )


class Hop(Structure):
    _fields_ = fields(
        ("groups", POINTER(Group)),
        ("updates", c_int32),
        ("nodes out relu_mask states grad_nodes", c_void_p),
    )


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
    groups = (Group * len(updates))()
    for u, update in enumerate(updates):
        tensors = (*weights[u], *(grads[u] for grads in weight_grads))
        groups[u] = Group(problem(edges, nodes, update.options), *map(Tensor.data_ptr, tensors))
    pointers = (tensor.data_ptr() if tensor.numel() else None for tensor in (nodes, *buffers))
    cpp.call(function, Hop(groups, len(updates), *pointers), nodes.device)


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
