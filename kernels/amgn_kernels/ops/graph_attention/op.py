"""`graph_attention`: its arguments are checked, and a backend is chosen."""

from typing import Any, Literal

import torch
from torch import Tensor

from amgn_kernels.backends import BACKENDS, choose, require
from amgn_kernels.ops.bitmask import take
from amgn_kernels.ops.dropout import new_seed
from amgn_kernels.ops.graph_attention import reference
from amgn_kernels.ops.graph_attention.arguments import (
    DIFFERENTIABLE,
    SCORES,
    SELF_LOOPS,
    GraphOptions,
    Operands,
    node_counts,
)
from amgn_kernels.ops.graph_attention.autograd import (
    UNWANTED,
    GraphAttentionFunction,
    edges_for,
    gradient_targets,
    run_forward,
)
from amgn_kernels.ops.graph_attention.checks import check_edge_type, check_operands, checked_indices, plain
from amgn_kernels.ops.graph_attention.operator import attention_op, sort_op
from amgn_kernels.runtime.arguments import cast, check_shape, compute_dtype, no_autocast
from amgn_kernels.runtime.fallback import warn_once
from amgn_kernels.runtime.torch_private import entry_point, is_traced, is_transformed

Normalize = Literal["receiver", "sender"]
Score = Literal["additive", "gatv2", "dot"]


@entry_point
def graph_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_index: Tensor,
    *,
    score: Score = "dot",
    score_weight: Tensor | None = None,
    edge_bias: Tensor | None = None,
    type_bias: Tensor | None = None,
    edge_key: Tensor | None = None,
    edge_value: Tensor | None = None,
    edge_type: Tensor | None = None,
    edge_attr: Tensor | None = None,
    edge_scale: Tensor | None = None,
    self_loops: Literal["keep", "append", "replace"] = "keep",
    normalize: Normalize = "receiver",
    negative_slope: float = 0.2,
    scale: float | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
    backend: str = "auto",
) -> Any:
    """Attend over each node's incoming edges.

        out[i] = sum over edges j -> i of softmax_i(score) * edge_scale * (value[j] + edge_value)

    With q = query[i], k = key[j] + edge_key and w = score_weight, each head's score is:

        "dot":       scale * (q . k) + edge_bias
        "gatv2":     scale * (w . LeakyReLU(q + k)) + edge_bias
        "additive":  LeakyReLU(w[0] . q + w[1] . k + edge_bias), or without w, LeakyReLU(q + k + edge_bias)

    Args:
        query: (receivers, heads, channels), or (receivers, heads) for additive scores with no `score_weight`.
        key: Like `query`, for the senders.
        value: (senders, heads, value channels).
        edge_index: (2, edges), senders then receivers, as in PyG. A repeated edge counts twice.
        score_weight: (heads, channels) for "gatv2", and (2, heads, channels) for "additive".
        edge_bias: (edges, heads).
        type_bias: (types, heads). The row of each edge's `edge_type` is added to its `edge_bias`.
        edge_key, edge_value: (edges, heads, channels). Additive scores take no `edge_key`.
        edge_type: (edges,) integers. `edge_key` and `edge_value` then have a row for each type.
        edge_attr: (edges, features). `edge_key` and `edge_value` then have a row for each feature, and an
            edge's term is the sum of those rows weighted by its features.
        edge_scale: (edges,) or (edges, heads) factors on the messages.
        self_loops: "append" adds a loop for each node after the last edge, and "replace" also ignores those
            in `edge_index`. Everything else that has a row for each edge has one for each added loop too.
        normalize: With "sender", the softmax runs over each sender's edges, and the sender asks: `query`
            belongs to the senders and `key` to the receivers.
        scale: 1 / sqrt(channels) for "dot" and 1 for "gatv2", by default.
        dropout: Applies to the weights whenever it is not zero, and follows torch's seed.
        return_weights: Also return the softmax, before dropout and `edge_scale`.
        backend: "auto", "triton", "cpp" or "reference".

    Returns:
        (receivers, heads, value channels), in the dtype of `value` or of autocast. A node with no incoming
        edge gets zeros. With `return_weights`, a pair of that and the (edges, heads) weights in at least
        float32.
    """
    check_options(normalize, dropout)
    if score not in SCORES:
        raise ValueError(f"score must be one of {SCORES}, got {score!r}")
    if self_loops not in SELF_LOOPS:
        raise ValueError(f"self_loops must be one of {SELF_LOOPS}, got {self_loops!r}")
    if value.ndim != 3 or not value.shape[1] * value.shape[2]:
        raise ValueError(f"value must have shape (senders, heads, channels), got {tuple(value.shape)}")
    heads, scalars = value.shape[1], score == "additive" and score_weight is None
    if query.ndim != (2 if scalars else 3) or query.shape[1] != heads or not query.shape[-1]:
        form = f"(nodes, {heads})" if scalars else f"(nodes, {heads}, channels)"
        raise ValueError(f"query must have shape {form} for these scores, got {tuple(query.shape)}")
    for name, rows, like in (
        ("key", key, query),
        ("edge_key", edge_key, query),
        ("edge_value", edge_value, value),
    ):
        if rows is not None:
            check_shape(name, rows, (*(rows.shape[:1] or [1]), *like.shape[1:]))
    if (score_weight is None) != (score == "dot") and not scalars:
        raise ValueError("score='gatv2' needs a score_weight, and score='dot' takes none")
    if score_weight is not None:
        check_shape("score_weight", score_weight, (*[2] * (score == "additive"), *query.shape[1:]))
    if score == "additive" and (scale is not None or edge_key is not None):
        raise ValueError("additive scores take no scale and no edge_key; pass the edges' part as edge_bias")
    if scale is None:
        scale = query.shape[-1] ** -0.5 if score == "dot" else 1.0

    if type_bias is not None:
        edge_bias = _with_type_bias(edge_bias, type_bias, edge_type, heads)
        if edge_attr is not None or (edge_key is None and edge_value is None):
            edge_type = None
    if edge_scale is not None and edge_scale.ndim == 1:
        edge_scale = edge_scale[:, None].expand(-1, heads)

    # Arguments that are one tensor stay one, so that they share one gradient.
    dtype = compute_dtype("value", value)
    values = cast(value, dtype).flatten(1)
    keys = values if key is value else key.flatten(1)
    key_terms = None if edge_key is None else cast(edge_key, compute_dtype("edge_key", edge_key)).flatten(1)
    if edge_value is None or edge_value is edge_key:
        value_terms = None if edge_value is None else key_terms
    else:
        value_terms = cast(edge_value, compute_dtype("edge_value", edge_value)).flatten(1)
    operands = Operands(
        keys if query is key else query.flatten(1),
        keys,
        values,
        score_weight,
        edge_bias,
        key_terms,
        value_terms,
        edge_attr,
        edge_scale,
        edge_type,
        new_seed(dropout, value.device),
    )
    options = GraphOptions(
        score, heads, normalize == "sender", self_loops, float(negative_slope), float(scale), float(dropout)
    )
    out, weights = attend(operands, edge_index, options, backend, return_weights)
    out = out.unflatten(1, (heads, value.shape[2]))
    return (out, weights) if return_weights else out


def _with_type_bias(
    edge_bias: Tensor | None, type_bias: Tensor, edge_type: Tensor | None, heads: int
) -> Tensor:
    if edge_type is None:
        raise ValueError("type_bias needs edge_type")
    check_edge_type(edge_type, edge_type.numel())
    check_shape("type_bias", type_bias, (*(type_bias.shape[:1] or [1]), heads))
    bias = take(type_bias, checked_indices(edge_type.long(), type_bias.shape[0]))
    if edge_bias is None:
        return bias
    check_shape("edge_bias", edge_bias, tuple(bias.shape))
    return bias + edge_bias


def check_options(normalize: str, dropout: float) -> None:
    if normalize not in ("receiver", "sender"):
        raise ValueError(f"normalize must be 'receiver' or 'sender', got {normalize!r}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must lie in 0..1, got {dropout}")


def choose_graph_backend(
    backend: str, device: torch.device, dtype: torch.dtype, op: str = "graph_attention"
) -> str:
    """The backend that runs an op on an edge list."""
    if backend in BACKENDS and backend != "reference":
        require(backend, op)
    chosen = choose(backend, device, dtype)
    if chosen == "cuda":
        warn_once(f"{op} is using its slow reference on {device}, where Triton cannot run")
        return "reference"
    return chosen


def backend_for_call(backend: str, device: torch.device, dtype: torch.dtype, op: str) -> str:
    """The same, but the reference under a transform for which the kernels have no rules."""
    backend = choose_graph_backend(backend, device, dtype, op)
    if backend != "reference" and is_transformed():
        warn_once(f"{op} runs its slow reference under torch.func and in forward mode")
        return "reference"
    return backend


def attend(
    operands: Operands, edge_index: Tensor, options: GraphOptions, backend: str, with_weights: bool = False
) -> tuple[Tensor, Tensor]:
    """`graph_attention` with heads and channels in one axis: a (receivers, width) result, and weights.

    Without `with_weights`, a backend may give None for them.
    """
    edge_index, value = plain(edge_index), operands.value
    device = check_operands(operands, edge_index, options)
    backend = backend_for_call(backend, device, value.dtype, "graph_attention")
    if backend == "reference":
        loops = node_counts(operands, options)[2]
        with no_autocast(device):
            ends = reference.with_self_loops(edge_index.long(), loops)
            return reference.graph_attention(operands, ends, loops, options)
    targets = gradient_targets(operands) if torch.is_grad_enabled() else [UNWANTED] * DIFFERENTIABLE
    if is_traced(value):
        packed = sort_op(edge_index, *node_counts(operands, options)) if backend == "triton" else None
        return attention_op(*operands, edge_index, packed, *options, targets, backend)
    edges = edges_for(operands, edge_index, None, options, backend)
    if max(targets) == UNWANTED:
        return run_forward(operands, edges, options, backend, with_weights)
    return GraphAttentionFunction.apply(*operands, (edges, options, targets, backend))
