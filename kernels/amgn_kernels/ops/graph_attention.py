"""Multi-head attention over a list of edges."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from amgn_kernels import graph_reference
from amgn_kernels.backends import BackendUnavailable, choose
from amgn_kernels.graph_arguments import (
    DIFFERENTIABLE,
    SCORES,
    SELF_LOOPS,
    Gradients,
    GraphOptions,
    Operands,
    node_counts,
)
from amgn_kernels.ops.arguments import cast, check_shape, common_device, compute_dtype, no_autocast
from amgn_kernels.ops.fallback import is_transformed, needs_reference, reference_gradients, warn_once
from amgn_kernels.ops.library import define, is_traced
from amgn_kernels.sorted_edges import sorted_edges

Normalize = Literal["receiver", "sender"]
Score = Literal["additive", "gatv2", "dot"]

INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

_MODULES = {"cpp": "amgn_kernels.backends.cpp_graph", "triton": "amgn_kernels.backends.triton.graph"}
_UNWANTED = -1


def graph_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_index: Tensor,
    *,
    score: Score = "dot",
    score_weight: Tensor | None = None,
    edge_bias: Tensor | None = None,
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
        edge_key, edge_value: (edges, heads, channels). Additive scores take no `edge_key`.
        edge_type: (edges,) integers. `edge_key` and `edge_value` then have a row for each type.
        edge_attr: (edges, features). `edge_key` and `edge_value` then have a row for each feature, and an
            edge's term is the sum of those rows weighted by its features.
        edge_scale: (edges,) factors on the messages. They get no gradient.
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
        edge_type,
        edge_scale,
        new_seed(dropout, value.device),
    )
    options = GraphOptions(
        score, heads, normalize == "sender", self_loops, float(negative_slope), float(scale), float(dropout)
    )
    out, weights = attend(operands, edge_index, options, backend)
    out = out.unflatten(1, (heads, value.shape[2]))
    return (out, weights) if return_weights else out


def check_options(normalize: str, dropout: float) -> None:
    if normalize not in ("receiver", "sender"):
        raise ValueError(f"normalize must be 'receiver' or 'sender', got {normalize!r}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must lie in 0..1, got {dropout}")


def new_seed(dropout: float, device: torch.device) -> Tensor | None:
    """The one number that a call's dropout draws from torch's generator."""
    return torch.randint(2**31, (), device=device) if dropout else None


def choose_graph_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that runs `graph_attention`."""
    if backend == "cuda":
        raise BackendUnavailable("the cuda backend has no graph_attention; on a GPU, use triton")
    chosen = choose(backend, device, dtype, False)
    if chosen == "cuda":
        warn_once(f"graph_attention is using its slow reference on {device}, where Triton cannot run")
        return "reference"
    return chosen


def attend(
    operands: Operands, edge_index: Tensor, options: GraphOptions, backend: str
) -> tuple[Tensor, Tensor]:
    """`graph_attention` with heads and channels in one axis: a (receivers, width) result, and weights."""
    if type(edge_index) is not Tensor and hasattr(edge_index, "as_tensor"):  # PyG's EdgeIndex.
        edge_index = edge_index.as_tensor()
    device = _check(operands, edge_index, options)
    value = operands.value
    backend = choose_graph_backend(backend, device, value.dtype)
    if backend != "reference" and is_transformed():
        warn_once("graph_attention runs its slow reference under torch.func and in forward mode")
        backend = "reference"
    if backend == "reference":
        loops = node_counts(operands, options)[2]
        with no_autocast(device):
            ends = graph_reference.with_self_loops(edge_index.long(), loops)
            return graph_reference.graph_attention(operands, ends, loops, options)
    targets = _targets(operands) if torch.is_grad_enabled() else [_UNWANTED] * DIFFERENTIABLE
    if is_traced(value):
        packed = _sort_op(edge_index, *node_counts(operands, options)) if backend == "triton" else None
        return _op(*operands, edge_index, packed, *options, targets, backend)
    edges = _sorted(operands, edge_index, None, options, backend)
    if max(targets) == _UNWANTED:
        return _forward(operands, edges, options, backend)
    return _Eager.apply(*operands, (edges, options, targets, backend))


def _check(operands: Operands, edge_index: Tensor, options: GraphOptions) -> torch.device:
    """Refuse every shape and dtype that would send a kernel outside a tensor."""
    if edge_index.ndim != 2 or edge_index.shape[0] != 2 or edge_index.dtype not in INDEX_DTYPES:
        raise ValueError(
            f"edge_index must hold integers and have shape (2, edges), "
            f"got {edge_index.dtype} {tuple(edge_index.shape)}"
        )
    query, key, value, score_weight, bias, edge_key, edge_value, attr, types, scale, _ = operands
    senders, receivers, loops = node_counts(operands, options)
    edges, width = edge_index.shape[1] + loops, query.shape[1]
    check_shape("query", query, (senders if options.by_sender else receivers, width))
    check_shape("key", key, (receivers if options.by_sender else senders, width))
    if score_weight is not None and score_weight.numel() != width * (2 if options.score == "additive" else 1):
        raise ValueError(f"score_weight does not fit {width} channels, got {tuple(score_weight.shape)}")
    if bias is not None:
        check_shape("edge_bias", bias, (edges, options.heads))
    if scale is not None:
        check_shape("edge_scale", scale, (edges,))
        if scale.requires_grad:
            raise ValueError("edge_scale gets no gradient; detach it")
    term = edge_value if edge_key is None else edge_key
    if term is not None:
        rows = edges if types is None and attr is None else term.shape[0]
        for name, table, columns in (
            ("edge_key", edge_key, width),
            ("edge_value", edge_value, value.shape[1]),
        ):
            if table is not None:
                check_shape(name, table, (rows, columns))
    if types is not None or attr is not None:
        if term is None or not term.shape[0] or (types is not None and attr is not None):
            raise ValueError(
                "pass either edge_type or edge_attr, with rows of edge_key or edge_value to choose from"
            )
        if attr is not None:
            check_shape("edge_attr", attr, (edges, term.shape[0]))
        elif types is not None and (types.shape != (edges,) or types.dtype not in INDEX_DTYPES):
            raise ValueError(
                f"edge_type must hold integers and have shape {(edges,)}, "
                f"got {types.dtype} {tuple(types.shape)}"
            )
    return common_device(edge_index, *[tensor for tensor in operands if tensor is not None])


def _targets(operands: Operands) -> list[int]:
    """For each operand that needs a gradient, the first that is the same tensor in a like role."""
    query, key, value, _, _, edge_key, edge_value = operands[:7]
    same = [0, 0 if key is query else 1, 0 if value is query else 1 if value is key else 2, 3, 4, 5, 6, 7]
    if edge_value is edge_key:
        same[6] = 5
    return [
        target if tensor is not None and tensor.requires_grad else _UNWANTED
        for target, tensor in zip(same, operands[:DIFFERENTIABLE], strict=True)
    ]


@cache
def _module(backend: str) -> Any:
    return importlib.import_module(_MODULES[backend])


def _sorted(
    operands: Operands, edge_index: Tensor, packed: Tensor | None, options: GraphOptions, backend: str
) -> Any:
    if packed is not None:
        return _module(backend).PackedEdges(packed, edge_index, *node_counts(operands, options))
    return sorted_edges(_module(backend).Edges, edge_index, *node_counts(operands, options))


def _new_results(operands: Operands, edges: int, options: GraphOptions) -> tuple[Tensor, Tensor]:
    value = operands.value
    out = value.new_zeros(node_counts(operands, options)[1], value.shape[1])
    return out, value.new_empty((edges, options.heads), dtype=torch.float32)


def _forward(operands: Operands, edges: Any, options: GraphOptions, backend: str) -> tuple[Tensor, Tensor]:
    if not edges.count:
        return _new_results(operands, 0, options)
    return _module(backend).forward(operands, edges, options)


def _new_gradients(operands: Operands, targets: Sequence[int]) -> dict[int, Tensor]:
    """Float32 buffers, by operand. Terms with a row for each edge keep their dtype, for they are large."""
    per_edge = operands.edge_type is None and operands.edge_attr is None
    term = operands.edge_value if operands.edge_key is None else operands.edge_key
    grads = {}
    for number, target in enumerate(targets):
        if number == target:
            like: Any = operands[number]
            dtype = term.dtype if term is not None and per_edge and number in (5, 6) else torch.float32
            grads[number] = like.new_empty(like.shape, dtype=dtype)
    return grads


def _backward(
    upstream: Sequence[Tensor | None],
    weights: Tensor,
    operands: Operands,
    edges: Any,
    options: GraphOptions,
    targets: Sequence[int],
    backend: str,
) -> dict[int, Tensor]:
    grads = _new_gradients(operands, targets)
    if not edges.count:
        return {number: grad.zero_() for number, grad in grads.items()}
    grad_out = _new_results(operands, 0, options)[0] if upstream[0] is None else upstream[0]
    buffers = Gradients(*map(grads.get, targets))
    _module(backend).backward(grad_out, upstream[1], weights, operands, edges, options, buffers)
    return grads


def _slow_gradients(
    upstream: Sequence[Tensor | None],
    operands: Operands,
    ends: Tensor,
    options: GraphOptions,
    targets: Sequence[int],
) -> list[Tensor | None]:
    loops = node_counts(operands, options)[2]
    wanted = [target != _UNWANTED for target in targets] + [False] * (len(operands) - DIFFERENTIABLE)
    return reference_gradients(
        "graph_attention",
        lambda *tensors: graph_reference.graph_attention(Operands(*tensors), ends, loops, options),
        operands,
        wanted,
        upstream,
    )


def _restore_sharing(saved: Sequence[Any], targets: Sequence[int]) -> Operands:
    """Saving for backward, or a compiler, may turn one tensor into several objects."""
    shared = [saved[number if target == _UNWANTED else target] for number, target in enumerate(targets)]
    return Operands(*shared, *saved[DIFFERENTIABLE:])


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.call = args
        edges, options, _, backend = ctx.call
        out, weights = _forward(Operands(*tensors), edges, options, backend)
        ctx.save_for_backward(weights, *tensors)
        ctx.set_materialize_grads(False)
        return out, weights

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        edges, options, targets, backend = ctx.call
        weights, *saved = ctx.saved_tensors
        operands = _restore_sharing(saved, targets)
        if upstream[0] is None and upstream[1] is None:
            return (None,) * (len(operands) + 1)
        if needs_reference(*upstream):
            return *_slow_gradients(upstream, operands, edges.ends, options, targets), None
        grads = _backward(upstream, weights, operands, edges, options, targets, backend)
        return *map(grads.get, range(len(operands))), None


# Compiled code reuses buffers without counting versions. The C++ backend compares values, so it can still
# look its sorted edges up. Triton cannot without waiting, so its edges are sorted by an operator, into
# `packed`.

_ARGUMENTS = (
    ", ".join(f"Tensor{'?' * (name in Operands._field_defaults)} {name}" for name in Operands._fields)
    + ", Tensor edge_index, Tensor? packed, str score, int heads, bool by_sender, str self_loops"
    + ", float slope, float scale, float dropout, int[] targets, str backend"
)


def _unpack(args: Sequence[Any]) -> tuple[Operands, Tensor, Tensor | None, GraphOptions, list[int], str]:
    count = len(Operands._fields)
    edge_index, packed, *options, targets, backend = args[count:]
    return (
        _restore_sharing(args[:count], targets),
        edge_index,
        packed,
        GraphOptions(*options),
        targets,
        backend,
    )


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    operands, edge_index, packed, options, _, backend = _unpack(args)
    return _forward(operands, _sorted(operands, edge_index, packed, options, backend), options, backend)


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    operands, edge_index, _, options, _, _ = _unpack(args)
    return _new_results(operands, edge_index.shape[1] + node_counts(operands, options)[2], options)


def _run_backward(
    grad_out: Tensor | None, grad_weights: Tensor | None, weights: Tensor, *args: Any
) -> list[Tensor]:
    operands, edge_index, packed, options, targets, backend = _unpack(args)
    edges = _sorted(operands, edge_index, packed, options, backend)
    return list(
        _backward((grad_out, grad_weights), weights, operands, edges, options, targets, backend).values()
    )


def _fake_backward(
    grad_out: Tensor | None, grad_weights: Tensor | None, weights: Tensor, *args: Any
) -> list[Tensor]:
    operands, *_, targets, _ = _unpack(args)
    return list(_new_gradients(operands, targets).values())


def _sort(edge_index: Tensor, *counts: int) -> Tensor:
    return _module("triton").pack(_module("triton").Edges(edge_index, *counts))


def _fake_sort(edge_index: Tensor, senders: int, receivers: int, loops: int) -> Tensor:
    return edge_index.new_empty(
        4 * (edge_index.shape[1] + loops) + senders + receivers + 2, dtype=torch.int32
    )


_sort_op = define(
    "sort_edges",
    "(Tensor edge_index, SymInt senders, SymInt receivers, SymInt loops) -> Tensor",
    _sort,
    _fake_sort,
)
_op = define("graph_attention", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _run, _fake)
_backward_op = define(
    "graph_attention_backward",
    f"(Tensor? grad_out, Tensor? grad_weights, Tensor weights, {_ARGUMENTS}) -> Tensor[]",
    _run_backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    tensors = len(Operands._fields) + 2
    ctx.save_for_backward(output[1], *inputs[:tensors])
    ctx.constants = inputs[tensors:]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    weights, *tensors = ctx.saved_tensors
    args = [*tensors, *ctx.constants]
    # A graph that was traced without gradients may be run with them.
    needed = ctx.needs_input_grad[:DIFFERENTIABLE]
    targets = args[-2] = [
        _UNWANTED if not need else number if target == _UNWANTED else target
        for number, (target, need) in enumerate(zip(args[-2], needed, strict=True))
    ]
    if needs_reference(*upstream):
        operands, edge_index, _, options, _, _ = _unpack(args)
        ends = graph_reference.with_self_loops(edge_index.long(), node_counts(operands, options)[2])
        return *_slow_gradients(upstream, operands, ends, options, targets), *[None] * (
            len(args) - len(operands)
        )
    numbers = [number for number, target in enumerate(targets) if number == target]
    grads = dict(zip(numbers, _backward_op(*upstream, weights, *args), strict=True))
    return tuple(map(grads.get, range(len(args))))


torch.library.register_autograd(_op, _gradients, setup_context=_save)
