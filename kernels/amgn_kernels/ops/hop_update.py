"""AMGN's update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels import reference
from amgn_kernels.backends import load
from amgn_kernels.buffers import new_update_outputs
from amgn_kernels.ops.arguments import (
    cast,
    check_edges,
    check_relations,
    check_shape,
    choose_backend,
    common_device,
    compute_dtype,
    no_autocast,
)
from amgn_kernels.ops.library import first_order_only, is_traced
from amgn_kernels.ops.relation_attention import _define, attention_op
from amgn_kernels.options import Options

_UPDATE = "Tensor nodes, Tensor edges, Tensor score_weight, Tensor proj_weight"


def group_update(
    nodes: Tensor,
    edges: Tensor,
    score_weight: Tensor,
    proj_weight: Tensor,
    *,
    relations: Sequence[int],
    negative_slope: float = 0.2,
    backend: str = "auto",
) -> Tensor:
    """Update nodes along one group of relations (AMGN Eq. 7-9).

    A node takes one softmax over all its (relation, neighbour) pairs, and adds the ReLU of the projected
    mean of those neighbours to itself. Without an edge in the group it is returned as it came.

    Shapes (B graphs, N nodes, D features, R relations):
        nodes: (B, N, D)
        edges: (B, N, N) uint8; bit r of [b, i, j] is set when i hears j through relation r
        score_weight: (R, 2, D), for the receiver and then the sender
        proj_weight: (D, D), as in nn.Linear
        relations: the R bit numbers of this group; other bits are ignored
        result: (B, N, D), in the dtype of `nodes` or of autocast
    """
    if nodes.ndim != 3:
        raise ValueError(f"nodes must have shape (B, N, D), got {tuple(nodes.shape)}")
    graphs, count, dim = nodes.shape
    relations = tuple(relations)
    check_relations(relations)
    check_edges(edges, graphs, count)
    check_shape("score_weight", score_weight, (len(relations), 2, dim))
    check_shape("proj_weight", proj_weight, (dim, dim))
    device = common_device(nodes, edges, score_weight, proj_weight)
    dtype = compute_dtype("nodes", nodes)
    nodes, score_weight, proj_weight = (
        cast(nodes, dtype),
        cast(score_weight, dtype),
        cast(proj_weight, dtype),
    )

    options = Options(relations, float(negative_slope))
    backend = choose_backend(backend, device, dtype, count)
    if backend == "reference" or not nodes.numel():
        with no_autocast(device):
            return reference.group_update(nodes, edges, score_weight, proj_weight, options)
    if backend == "cuda":  # Its kernel is the attention; cuBLAS does the projections.
        with no_autocast(device):
            scores = reference.node_scores(nodes.float(), score_weight.float())
            heard = attention_op(*scores, nodes[:, None], edges, None, *options, backend)
            return nodes + F.linear(heard[:, 0], proj_weight).relu()
    return _run(nodes, edges, score_weight, proj_weight, options, backend)


def _like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


update_op = _define(
    "group_update",
    "update_forward",
    f"{_UPDATE}, bool training",
    "(Tensor, Tensor)",
    lambda nodes, edges, score, proj, training, *_: new_update_outputs(nodes, training),
)
update_backward_op = _define(
    "group_update_backward",
    "update_backward",
    f"Tensor grad, Tensor fired, {_UPDATE}",
    "(Tensor, Tensor, Tensor)",
    lambda grad, fired, nodes, edges, score, proj, *_: _like(nodes, score, proj),
)


def _save_update(ctx: Any, inputs: Any, output: Any) -> None:
    if not inputs[4]:
        raise ValueError("amgn::group_update needs training=True when its inputs require gradients")
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.options = inputs[5:]


def _update_gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    first_order_only()
    nodes, score, proj = update_backward_op(grad, *ctx.saved_tensors, *ctx.options)
    return nodes, None, score, proj, *[None] * 6


torch.library.register_autograd(update_op, _update_gradients, setup_context=_save_update)


class _EagerUpdate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, ctx.options, ctx.backend = args
        out, fired = ctx.backend.update_forward(*tensors, True, ctx.options)
        ctx.save_for_backward(fired, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        nodes, score, proj = ctx.backend.update_backward(grad, *ctx.saved_tensors, ctx.options)
        return nodes, None, score, proj, None, None


def _run(nodes: Tensor, edges: Tensor, score: Tensor, proj: Tensor, options: Options, backend: str) -> Tensor:
    training = torch.is_grad_enabled() and (nodes.requires_grad or score.requires_grad or proj.requires_grad)
    if torch.compiler.is_compiling() or is_traced(nodes):
        return update_op(nodes, edges, score, proj, training, *options, backend)[0]
    if training:
        return _EagerUpdate.apply(nodes, edges, score, proj, options, load(backend))
    return load(backend).update_forward(nodes, edges, score, proj, False, options)[0]
