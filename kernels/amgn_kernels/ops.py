"""The kernels as torch operators, with their gradients.

Tracing goes through `torch.ops.amgn`. Plain eager calls go straight to the backend, because the
dispatcher costs more than a GPU kernel takes.
"""

from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends import load
from amgn_kernels.buffers import new_attention_grads, new_attention_output, new_update_outputs
from amgn_kernels.options import Options

_OPTIONS = "int[] relations, float slope, bool by_sender, float dropout, str backend"
_UPDATE = "Tensor nodes, Tensor edges, Tensor score_weight, Tensor proj_weight"
_ATTENTION = "Tensor receiver_score, Tensor sender_score, Tensor values, Tensor edges, Tensor? seed"


def _define(name: str, method: str, arguments: str, results: str, fake: Any) -> Any:
    def run(*args: Any) -> Any:
        *tensors, relations, slope, by_sender, dropout, backend = args
        return getattr(load(backend), method)(*tensors, Options(tuple(relations), slope, by_sender, dropout))

    torch.library.define(f"amgn::{name}", f"({arguments}, {_OPTIONS}) -> {results}")
    torch.library.impl(f"amgn::{name}", "CompositeExplicitAutograd", run)
    torch.library.register_fake(f"amgn::{name}", fake)
    return getattr(torch.ops.amgn, name).default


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
attention_op = _define(
    "relation_attention",
    "attention_forward",
    _ATTENTION,
    "Tensor",
    lambda receiver, sender, values, *_: new_attention_output(values),
)
attention_backward_op = _define(
    "relation_attention_backward",
    "attention_backward",
    f"Tensor grad, {_ATTENTION}",
    "(Tensor, Tensor, Tensor)",
    lambda grad, receiver, sender, values, *_: new_attention_grads(receiver, values),
)


def _first_order_only() -> None:
    # once_differentiable would let a second derivative be silently zero when the first starts from a sum.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused ops have no second derivative; pass backend='reference' for create_graph"
        )


def _save_update(ctx: Any, inputs: Any, output: Any) -> None:
    if not inputs[4]:
        raise ValueError("amgn::group_update needs training=True when its inputs require gradients")
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.options = inputs[5:]


def _update_gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    _first_order_only()
    nodes, score, proj = update_backward_op(grad, *ctx.saved_tensors, *ctx.options)
    return nodes, None, score, proj, *[None] * 6


def _save_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _attention_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    _first_order_only()
    return *attention_backward_op(grad, *ctx.saved_tensors, *ctx.options), *[None] * 7


torch.library.register_autograd(update_op, _update_gradients, setup_context=_save_update)
torch.library.register_autograd(attention_op, _attention_gradients, setup_context=_save_attention)


class _EagerUpdate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, ctx.options, ctx.backend = args
        out, fired = ctx.backend.update_forward(*tensors, True, ctx.options)
        ctx.save_for_backward(fired, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _first_order_only()
        nodes, score, proj = ctx.backend.update_backward(grad, *ctx.saved_tensors, ctx.options)
        return nodes, None, score, proj, None, None


def group_update(
    nodes: Tensor, edges: Tensor, score: Tensor, proj: Tensor, options: Options, backend: str
) -> Tensor:
    training = torch.is_grad_enabled() and (nodes.requires_grad or score.requires_grad or proj.requires_grad)
    if torch.compiler.is_compiling() or _is_traced(nodes):
        return update_op(nodes, edges, score, proj, training, *options, backend)[0]
    if training:
        return _EagerUpdate.apply(nodes, edges, score, proj, options, load(backend))
    return load(backend).update_forward(nodes, edges, score, proj, False, options)[0]


def _is_traced(tensor: Tensor) -> bool:
    """Whether something other than torch.compile needs to see the operator."""
    return (
        type(tensor) not in (Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
    )
