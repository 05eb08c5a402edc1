"""The public ops: check the arguments, choose a backend, run it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels import ops, reference
from amgn_kernels.backends import MAX_NODES, choose
from amgn_kernels.edges import MAX_RELATIONS
from amgn_kernels.options import Options

Normalize = Literal["receiver", "sender"]

_BITS = frozenset(range(MAX_RELATIONS))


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
    _check_relations(relations)
    _check_edges(edges, graphs, count)
    _check_shape("score_weight", score_weight, (len(relations), 2, dim))
    _check_shape("proj_weight", proj_weight, (dim, dim))
    device = _common_device(nodes, edges, score_weight, proj_weight)
    dtype = _compute_dtype("nodes", nodes)
    nodes, score_weight, proj_weight = (
        _cast(nodes, dtype),
        _cast(score_weight, dtype),
        _cast(proj_weight, dtype),
    )

    options = Options(relations, float(negative_slope))
    backend = _choose(backend, device, dtype, count)
    if backend == "reference" or not nodes.numel():
        with _no_autocast(device):
            return reference.group_update(nodes, edges, score_weight, proj_weight, options)
    if backend == "cuda":  # Its kernel is the attention; cuBLAS does the projections.
        with _no_autocast(device):
            scores = reference.node_scores(nodes.float(), score_weight.float())
            heard = ops.attention_op(*scores, nodes[:, None], edges, None, *options, backend)
            return nodes + F.linear(heard[:, 0], proj_weight).relu()
    return ops.group_update(nodes, edges, score_weight, proj_weight, options, backend)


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
    receiver, or of each sender. A node that hears nobody gets zeros. `dropout` applies to alpha whenever
    it is not zero, and follows torch's seed.

    Shapes (B graphs, H heads, R relations, N nodes, D features):
        receiver_score, sender_score: (B, H, R, N); relation r is bit r
        values: (B, H, N, D), or (B, H, R, N, D) for values that differ by relation
        edges: (B, N, N) uint8
        result: (B, H, N, D), in the dtype of `values` or of autocast
    """
    options = _attention_options(receiver_score, sender_score, edges, normalize, negative_slope, dropout)
    graphs, heads, relations, count = receiver_score.shape
    leading = (graphs, heads, relations, count) if values.ndim == 5 else (graphs, heads, count)
    _check_shape("values", values, (*leading, *(values.shape[-1:] or [1])))
    device = _common_device(values, receiver_score, sender_score, edges)
    values = _cast(values, _compute_dtype("values", values))
    wide = torch.promote_types(values.dtype, torch.float32)
    seed = torch.randint(2**31, (), device=device) if dropout else None
    tensors = _cast(receiver_score, wide), _cast(sender_score, wide), values, edges, seed

    backend = _choose(backend, device, values.dtype, count)
    if backend == "reference" or not values.numel():
        with _no_autocast(device):
            return reference.relation_attention(*tensors, options)
    return ops.attention_op(*tensors, *options, backend)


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
        _check_relations(tuple(relations))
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
    _check_shape("sender_score", sender_score, tuple(receiver_score.shape))
    _check_edges(edges, receiver_score.shape[0], receiver_score.shape[3])
    if normalize not in ("receiver", "sender"):
        raise ValueError(f"normalize must be 'receiver' or 'sender', got {normalize!r}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must lie in 0..1, got {dropout}")
    return Options(tuple(range(receiver_score.shape[2])), float(slope), normalize == "sender", float(dropout))


def _check_relations(relations: tuple[int, ...]) -> None:
    if not relations or len(_BITS & frozenset(relations)) != len(relations):
        raise ValueError(f"relations must be 1 to 8 different bit numbers from 0 to 7, got {relations}")


def _check_edges(edges: Tensor, graphs: int, count: int) -> None:
    if edges.dtype != torch.uint8 or edges.shape != (graphs, count, count):
        raise ValueError(
            f"edges must be a uint8 bitmask of shape {(graphs, count, count)}, got {edges.dtype} "
            f"{tuple(edges.shape)}. Make one with pack_edge_types, pack_masks or pack_edge_index."
        )


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def _common_device(first: Tensor, *others: Tensor) -> torch.device:
    device = first.device
    for other in others:
        if other.device != device:
            raise ValueError(f"all tensors must be on one device, got {device} and {other.device}")
    return device


def _autocasting(device: torch.device) -> bool:
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def _compute_dtype(name: str, tensor: Tensor) -> torch.dtype:
    if not tensor.is_floating_point():
        raise ValueError(f"{name} must be floating point, got {tensor.dtype}")
    if tensor.dtype != torch.float64 and _autocasting(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def _no_autocast(device: torch.device) -> Any:
    return torch.autocast(device.type, enabled=False) if _autocasting(device) else nullcontext()


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # Even a no-op `to` costs a microsecond.


def _choose(backend: str, device: torch.device, dtype: torch.dtype, count: int) -> str:
    # A branch, so that torch.compile guards a symbolic size and passes a plain bool.
    if count > MAX_NODES:
        return choose(backend, device, dtype, True)
    return choose(backend, device, dtype, False)
