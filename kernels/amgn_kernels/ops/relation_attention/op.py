"""`relation_attention`: its checks, its choice of backend, and its operator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends import choose, kernels, require
from amgn_kernels.ops.bitmask import MAX_NODES, MAX_RELATIONS, check_edges, check_relations, list_links, take
from amgn_kernels.ops.dropout import new_seed
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.op import Normalize, attend, check_options
from amgn_kernels.ops.relation_attention import reference
from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.ops.relation_attention.buffers import new_attention_grads, new_attention_output
from amgn_kernels.runtime.arguments import cast, check_shape, common_device, compute_dtype, no_autocast
from amgn_kernels.runtime.fallback import needs_reference, reference_gradients
from amgn_kernels.runtime.library import define
from amgn_kernels.runtime.torch_private import entry_point, is_traced, is_transformed

_OP = "relation_attention"
_OPTIONS = "int[] relations, float slope, bool by_sender, float dropout, str backend"
_ATTENTION = "Tensor receiver_score, Tensor sender_score, Tensor values, Tensor edges, Tensor? seed"


@entry_point
def relation_attention(
    receiver_score: Tensor,
    sender_score: Tensor,
    values: Tensor,
    edges: Tensor,
    *,
    normalize: Normalize = "receiver",
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Multi-head graph attention: out[i] is the sum of alpha[r, i, j] * values[j] over the links (r, j) of i.

    alpha is the softmax of LeakyReLU(receiver_score[r, i] + sender_score[r, j]) over the links of each
    receiver, or of each sender. A node that has no link gets zeros. `dropout` applies to alpha whenever
    it is not zero, and follows torch's seed. Graphs of over 512 nodes are listed as edges for
    `graph_attention`.

    Shapes (B graphs, H heads, R relations, N nodes, D features):
        receiver_score, sender_score: (B, H, R, N); relation r is bit r
        values: (B, H, N, D), or (B, H, R, N, D) for values that differ by relation
        edges: (B, N, N) uint8
        result: (B, H, N, D), in the dtype of `values` or of autocast
    """
    options = _attention_options(receiver_score, sender_score, edges, normalize, negative_slope, dropout)
    graphs, heads, relations, count = receiver_score.shape
    leading = (graphs, heads, relations, count) if values.ndim == 5 else (graphs, heads, count)
    check_shape("values", values, (*leading, *(values.shape[-1:] or [1])))
    device = common_device(values, receiver_score, sender_score, edges)
    values = cast(values, compute_dtype("values", values))
    wide = torch.promote_types(values.dtype, torch.float32)
    seed = new_seed(dropout, device)
    tensors = cast(receiver_score, wide), cast(sender_score, wide), values, edges, seed

    if count > MAX_NODES and values.numel():
        return _as_edge_list(*tensors, options, backend)
    backend = choose(backend, device, values.dtype)
    if backend == "reference" or not values.numel():
        with no_autocast(device):
            return reference.relation_attention(*tensors, options)
    require(backend, _OP)
    if any(map(is_traced, tensors[:4])) or is_transformed():
        return attention_op(*tensors, *options, backend)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors[:3]):
        return _EagerAttention.apply(*tensors, *options, backend)
    return kernels(backend, _OP).attention_forward(*tensors, options)


def _as_edge_list(
    receiver_score: Tensor,
    sender_score: Tensor,
    values: Tensor,
    edges: Tensor,
    seed: Tensor | None,
    options: Options,
    backend: str,
) -> Tensor:
    """The batch as one graph. A "pair" is a node with a relation, numbered node * R + relation."""
    graphs, heads, relations, count = receiver_score.shape
    edge_index, relation = list_links(edges, relations)
    receivers, senders = (
        score.permute(0, 3, 2, 1).reshape(-1, heads) for score in (receiver_score, sender_score)
    )
    rows = values.transpose(1, -2).reshape(-1, heads * values.shape[-1])
    if relations == 1:
        operands = Operands(
            *((senders, receivers) if options.by_sender else (receivers, senders)), rows, seed=seed
        )
    else:
        sending, receiving = edge_index * relations + relation
        bias = take(receivers, receiving) + take(senders, sending)
        zeros = bias.new_zeros(graphs * count, heads)
        operands = Operands(zeros, zeros, rows, edge_bias=bias, seed=seed)
        if values.ndim == 5:
            nothing = rows.new_zeros(rows.shape[1]).expand(graphs * count, -1)
            operands = operands._replace(value=nothing, edge_value=rows, edge_type=sending)
    listed = GraphOptions("additive", heads, options.by_sender, slope=options.slope, dropout=options.dropout)
    return attend(operands, edge_index, listed, backend)[0].view(graphs, count, heads, -1).transpose(1, 2)


@entry_point
def attention_weights(
    receiver_score: Tensor,
    sender_score: Tensor,
    edges: Tensor,
    *,
    normalize: Normalize = "receiver",
    negative_slope: float = 0.2,
    relations: Sequence[int] | None = None,
) -> Tensor:
    """The alpha of `relation_attention`, for explanations. The fused ops never store it.

    Shapes:
        receiver_score, sender_score: (B, H, R, N)
        edges: (B, N, N) uint8
        relations: the R bit numbers, 0..R-1 by default
        result: (B, H, R, N, N), receiver then sender, in at least float32
    """
    options = _attention_options(receiver_score, sender_score, edges, normalize, negative_slope, 0.0)
    if relations is not None:
        check_relations(tuple(relations))
        if len(relations) != len(options.relations):
            raise ValueError(
                f"the scores have {len(options.relations)} relations, but got {tuple(relations)}"
            )
        options = options._replace(relations=tuple(relations))
    wide = torch.promote_types(receiver_score.dtype, torch.float32)
    return reference.attention_weights(receiver_score.to(wide), sender_score.to(wide), edges, options)


def _attention_options(
    receiver_score: Tensor, sender_score: Tensor, edges: Tensor, normalize: str, slope: float, dropout: float
) -> Options:
    if receiver_score.ndim != 4 or not 1 <= receiver_score.shape[2] <= MAX_RELATIONS:
        raise ValueError(
            f"receiver_score must have shape (B, H, R, N) with R in 1..{MAX_RELATIONS}, "
            f"got {tuple(receiver_score.shape)}"
        )
    check_shape("sender_score", sender_score, tuple(receiver_score.shape))
    check_edges(edges, receiver_score.shape[0], receiver_score.shape[3])
    check_options(normalize, dropout)
    return Options(tuple(range(receiver_score.shape[2])), float(slope), normalize == "sender", float(dropout))


def _define(name: str, method: str, arguments: str, results: str, fake: Any) -> Any:
    def run(*args: Any) -> Any:
        *tensors, relations, slope, by_sender, dropout, backend = args
        return getattr(kernels(backend, _OP), method)(
            *tensors, Options(tuple(relations), slope, by_sender, dropout)
        )

    return define(name, f"({arguments}, {_OPTIONS}) -> {results}", run, fake)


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


def _save_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _attention_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    options = Options(tuple(ctx.options[0]), *ctx.options[1:-1])
    if not needs_reference(grad):
        if is_traced(grad):
            return *attention_backward_op(grad, *ctx.saved_tensors, *ctx.options), *[None] * 7
        return *kernels(ctx.options[-1], _OP).attention_backward(grad, *ctx.saved_tensors, options), *[
            None
        ] * 7
    grads = reference_gradients(
        "relation_attention",
        lambda *tensors: [partial(reference.relation_attention, options=options)(*tensors)],
        ctx.saved_tensors,
        [*ctx.needs_input_grad[:3], False, False],
        [grad],
    )
    return *grads, *[None] * 5


class _EagerAttention(torch.autograd.Function):
    """The operator without the dispatcher, which costs more than a small graph does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_attention(ctx, inputs, None)
        return kernels(inputs[-1], _OP).attention_forward(*inputs[:5], Options(*inputs[5:-1]))

    backward = staticmethod(_attention_gradients)


torch.library.register_autograd(attention_op, _attention_gradients, setup_context=_save_attention)
