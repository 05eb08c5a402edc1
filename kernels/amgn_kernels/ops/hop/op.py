"""`hop_update` and `group_update`: their checks, their choice of backend, and their operator."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends import BackendUnavailable, choose, kernels, serves
from amgn_kernels.ops.bitmask import MAX_NODES, check_edges, check_relations
from amgn_kernels.ops.hop import edge_list, reference
from amgn_kernels.ops.hop.arguments import Update, new_hop_outputs
from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.ops.relation_attention.op import attention_op
from amgn_kernels.runtime.arguments import (
    cast,
    cast_all,
    check_shape,
    common_device,
    compute_dtype,
    no_autocast,
)
from amgn_kernels.runtime.fallback import needs_reference, reference_gradients, warn_once
from amgn_kernels.runtime.library import define
from amgn_kernels.runtime.torch_private import entry_point, is_traced


@entry_point
def hop_update(
    nodes: Tensor,
    edges: Tensor,
    score_weights: Sequence[Tensor],
    proj_weights: Sequence[Tensor],
    *,
    groups: Sequence[Sequence[int]],
    negative_slope: float = 0.2,
    backend: str = "auto",
) -> Tensor:
    """Apply `group_update` for each group in turn, as one op (AMGN Eq. 7-12).

    Args:
        nodes: (B, N, D), for B graphs of N nodes with D features.
        edges: (B, N, N) uint8. Bit r of [b, i, j] is set when i receives from j through relation r.
        score_weights: one (R, 2, D) tensor for each group of R relations.
        proj_weights: one (D, D) tensor for each group.
        groups: the bit numbers of each update's relations, in the order of the updates.

    Returns:
        (B, N, D), in the dtype of `nodes` or of autocast.
    """
    if not len(groups) == len(score_weights) == len(proj_weights) > 0:
        raise ValueError(
            "groups, score_weights and proj_weights must each have one entry for every update, and at "
            f"least one, got {len(groups)}, {len(score_weights)} and {len(proj_weights)}"
        )
    if nodes.ndim != 3:
        raise ValueError(f"nodes must have shape (B, N, D), got {tuple(nodes.shape)}")
    graphs, count, dim = nodes.shape
    check_edges(edges, graphs, count)
    device = common_device(nodes, edges, *score_weights, *proj_weights)
    dtype = compute_dtype("nodes", nodes)
    nodes, updates = cast(nodes, dtype), []
    for group, score, proj in zip(groups, score_weights, proj_weights, strict=True):
        if isinstance(group, int):
            raise ValueError(f"groups must hold a sequence of bit numbers for each update, got {groups}")
        relations = tuple(group)
        check_relations(relations)
        check_shape("score_weight", score, (len(relations), 2, dim))
        check_shape("proj_weight", proj, (dim, dim))
        options = Options(relations, float(negative_slope))
        updates.append(Update(score, proj, options))

    backend = choose(backend, device, dtype)
    if backend == "reference" or not nodes.numel():
        return _in_turn(nodes, edges, updates)
    if count > (most := _most_nodes(backend)):
        if not serves(backend, "graph_attention"):
            raise BackendUnavailable(f"the {backend} backend takes at most {most} nodes a graph")
        if not is_traced(nodes) and not (nodes.is_cuda and torch.cuda.is_current_stream_capturing()):
            return edge_list.hop(nodes, edges, _cast(updates, dtype), backend)
        # The number of links would decide the shapes, and the host would have to wait for it.
        warn_once(f"past {most} nodes, a hop runs its slow reference while it is traced or captured")
        return _in_turn(nodes, edges, updates)
    if serves(backend, "hop"):
        return _run(nodes, edges, updates, backend)
    if serves(backend, "relation_attention"):
        return _in_turn(nodes, edges, updates, partial(_aggregate, backend))
    return edge_list.hop(nodes, edges, _cast(updates, dtype), backend)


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

        e[r,i,j] = LeakyReLU(score_weight[r,0] . nodes[i] + score_weight[r,1] . nodes[j])
        out[i] = nodes[i] + ReLU(proj_weight @ sum over links (r, j) of softmax_i(e) * nodes[j])

    Args:
        nodes: (B, N, D), for B graphs of N nodes with D features.
        edges: (B, N, N) uint8. Bit r of [b, i, j] is set when i receives from j through relation r.
        score_weight: (R, 2, D), for the receiver and then the sender.
        proj_weight: (D, D), as in nn.Linear.
        relations: the R bit numbers of this group. Other bits are ignored.

    Returns:
        (B, N, D), in the dtype of `nodes` or of autocast. A node with no edge in the group is unchanged.
    """
    weights = (score_weight,), (proj_weight,)
    return hop_update(
        nodes, edges, *weights, groups=(relations,), negative_slope=negative_slope, backend=backend
    )


@torch.compiler.assume_constant_result
def _most_nodes(backend: str) -> int:
    return getattr(kernels(backend, "hop"), "MOST_NODES", MAX_NODES)


def _cast(updates: Sequence[Update], dtype: torch.dtype) -> list[Update]:
    return [Update(cast(score, dtype), cast(proj, dtype), options) for score, proj, options in updates]


def _joined(weights: Sequence[Tensor], options: Sequence[Options]) -> list[Update]:
    """From every score weight and then every projection."""
    return list(map(Update, weights, weights[len(options) :], options))


def _in_turn(
    nodes: Tensor, edges: Tensor, updates: Sequence[Update], aggregate: Any = reference.aggregate
) -> Tensor:
    with no_autocast(nodes.device):
        for update in _cast(updates, nodes.dtype):
            nodes = reference.group_update(nodes, edges, *update, aggregate)
    return nodes


def _slow_gradients(
    grad: Tensor, edges: Tensor, inputs: Sequence[Tensor], options: Sequence[Options]
) -> list[Any]:
    """The reference's, for the `inputs`: the nodes, each score weight, and each projection."""

    def hop(nodes: Tensor, *weights: Tensor) -> list[Tensor]:
        return [_in_turn(nodes, edges, _joined(weights, options))]

    return reference_gradients("hop_update", hop, inputs, [tensor.requires_grad for tensor in inputs], [grad])


def _aggregate(backend: str, nodes: Tensor, edges: Tensor, score_weight: Tensor, options: Options) -> Tensor:
    """For a backend whose kernel is the attention alone. torch does the projections."""
    scores = reference.node_scores(nodes.float(), score_weight.float())
    return attention_op(*scores, nodes[:, None], edges, None, *options, backend)[:, 0]


def _run(nodes: Tensor, edges: Tensor, updates: list[Update], backend: str) -> Tensor:
    scores, projs, options = zip(*updates, strict=True)
    weights = *scores, *projs
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (nodes, *weights))
    if is_traced(nodes):
        relations = [bit for option in options for bit in option.relations]
        narrow = [[cast(weight, nodes.dtype) for weight in some] for some in (scores, projs)]
        return forward_op(nodes, edges, *narrow, relations, options[0].slope, backend, training)[0]
    if training:
        return _EagerHop.apply(kernels(backend, "hop"), options, edges, nodes, *weights)
    updates = _joined(cast_all(weights, [nodes.dtype] * len(weights)), options)
    return kernels(backend, "hop").hop_forward(nodes, edges, updates, False)[0]


class _EagerHop(torch.autograd.Function):
    """It casts the weights itself, since under autocast a launch for each would outnumber the hop's own."""

    @staticmethod
    def forward(
        ctx: Any, backend: Any, options: Sequence[Options], edges: Tensor, nodes: Tensor, *weights: Tensor
    ) -> Tensor:
        narrow = cast_all(weights, [nodes.dtype] * len(weights))
        out, *saved = backend.hop_forward(nodes, edges, _joined(narrow, options), True)
        ctx.backend, ctx.options = backend, options
        ctx.save_for_backward(*saved, edges, nodes, *weights, *(() if narrow is weights else narrow))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        relu_mask, states, edges, nodes, *saved = ctx.saved_tensors
        weights, narrow = saved[: 2 * len(ctx.options)], saved[-2 * len(ctx.options) :]
        if needs_reference(grad):
            return None, None, None, *_slow_gradients(grad, edges, (nodes, *weights), ctx.options)
        updates = _joined(narrow, ctx.options)
        grad_nodes, scores, projs = ctx.backend.hop_backward(grad, relu_mask, states, nodes, edges, updates)
        return (
            None,
            None,
            None,
            grad_nodes,
            *cast_all([*scores, *projs], [weight.dtype for weight in weights]),
        )


def _updates(scores: list[Tensor], projs: list[Tensor], relations: list[int], slope: float) -> list[Update]:
    """A schema has no nested lists, so the operators take the groups' bits end to end."""
    bits = iter(relations)
    options = (Options(tuple(islice(bits, len(score))), slope) for score in scores)
    return list(map(Update, scores, projs, options))


def _forward(nodes: Tensor, edges: Tensor, *rest: Any) -> Any:
    *updates, backend, training = rest
    return kernels(backend, "hop").hop_forward(nodes, edges, _updates(*updates), training)


def _fake_forward(nodes: Tensor, edges: Tensor, scores: list[Tensor], *rest: Any) -> Any:
    backend, training = rest[-2:]
    return getattr(kernels(backend, "hop"), "new_hop_outputs", new_hop_outputs)(nodes, len(scores), training)


def _backward(*args: Any) -> Any:
    grad_nodes, *grads = kernels(args[-1], "hop").hop_backward(*args[:5], _updates(*args[5:-1]))
    # An operator's results may not share their memory.
    return grad_nodes, *([_alone(grad) for grad in some] for some in grads)


def _alone(tensor: Tensor) -> Tensor:
    return tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()


def _fake_backward(*args: Any) -> Any:
    nodes, _, scores, projs = args[3:7]
    return nodes.new_empty(nodes.shape), *([w.new_empty(w.shape) for w in some] for some in (scores, projs))


_INPUTS = (
    "Tensor nodes, Tensor edges, Tensor[] score_weights, Tensor[] proj_weights, int[] relations, "
    "float slope, str backend"
)
forward_op = define(
    "hop_update",
    f"({_INPUTS}, bool training) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
backward_op = define(
    "hop_update_backward",
    f"(Tensor grad, Tensor relu_mask, Tensor states, {_INPUTS}) -> (Tensor, Tensor[], Tensor[])",
    _backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    nodes, edges, scores, projs, *ctx.options, training = inputs
    if not training:
        raise ValueError("amgn::hop_update needs training=True when its inputs require gradients")
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], nodes, edges, *scores, *projs)


def _gradients(ctx: Any, grad: Tensor, *_: None) -> tuple[Any, ...]:
    relu_mask, states, nodes, edges, *weights = ctx.saved_tensors
    half = len(weights) // 2
    inputs = nodes, edges, weights[:half], weights[half:], *ctx.options
    if needs_reference(grad):
        options = [update.options for update in _updates(*inputs[2:-1])]
        grad_nodes, *grads = _slow_gradients(grad, edges, (nodes, *weights), options)
        scores, projs = grads[:half], grads[half:]
    else:
        grad_nodes, scores, projs = backward_op(grad, relu_mask, states, *inputs)
    return grad_nodes, None, scores, projs, None, None, None, None


torch.library.register_autograd(forward_op, _gradients, setup_context=_save)
