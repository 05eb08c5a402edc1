"""PyG's GATConv and RGATConv. PyG is never imported: a model that has these layers has loaded it."""

import logging
import sys
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.adapters.blocks import Blocks, NotCovered, split_into_blocks
from amgn_kernels.backends import backend_for
from amgn_kernels.edges import MAX_RELATIONS
from amgn_kernels.ops.relation_attention import relation_attention

log = logging.getLogger("amgn_kernels")

_METHODS = ("forward", "message", "edge_update", "aggregate", "update", "message_and_aggregate")
_HOOKS = [
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for when in ("pre_", "")
]


def _base(layer: Any) -> Any:
    conv = sys.modules.get("torch_geometric.nn.conv")
    return next((c for c in (conv.GATConv, conv.RGATConv) if isinstance(layer, c)), None) if conv else None


def recognises(layer: Any) -> bool:
    return _base(layer) is not None


def refusal(layer: Any) -> str | None:
    base = _base(layer)
    for method in _METHODS:
        if method in vars(layer) or getattr(type(layer), method) is not getattr(base, method):
            return f"it has its own {method}()"
    if layer.aggr not in ("add", "sum") or layer.flow != "source_to_target":
        return f"it has aggr={layer.aggr!r} and flow={layer.flow!r}; only the defaults are covered"
    if base.__name__ == "GATConv":
        return None
    modes = layer.attention_mechanism, layer.attention_mode, layer.mod
    if modes != ("across-relation", "additive-self-attention", None):
        return f"its attention is {modes}; only the default is covered"
    if layer.num_relations > MAX_RELATIONS:
        return f"it has {layer.num_relations} relations, and the fused op takes {MAX_RELATIONS}"
    return None


def forward(layer: Any, backend: str, /, *args: Any, **kwargs: Any) -> Tensor | None:
    try:
        return (_rgat if hasattr(layer, "num_relations") else _gat)(layer, backend, *args, **kwargs)
    except NotCovered as reason:
        log.debug("%s ran its own code: %s", type(layer).__name__, reason)
        return None


def _within(indices: Tensor, count: int) -> bool:
    least, most = torch.stack(indices.aminmax()).tolist()
    return least >= 0 and most < count


def _check(layer: Any, backend: str, x: Any, edge_index: Any, **extras: Any) -> tuple[Tensor, Tensor]:
    """The senders and receivers of a call that the fused op covers."""
    if given := [name for name, value in extras.items() if value is not None]:
        raise NotCovered(f"{given[0]} was passed")
    if not isinstance(x, Tensor) or x.ndim != 2 or not x.is_floating_point():
        raise NotCovered("x is not one matrix of features")
    if backend == "auto" and backend_for(x.device, x.dtype) == "reference":
        raise NotCovered(f"no fused backend runs {x.dtype} on {x.device}")
    if layer.explain or any(getattr(layer, hooks) for hooks in _HOOKS):
        raise NotCovered("the layer is being explained, or has message hooks")
    if (
        not isinstance(edge_index, Tensor)
        or edge_index.layout != torch.strided
        or edge_index.is_floating_point()
    ):
        raise NotCovered("edge_index is not a list of edges")
    edge_index = edge_index.as_tensor() if hasattr(edge_index, "as_tensor") else edge_index
    if (
        edge_index.ndim != 2
        or len(edge_index) != 2
        or not edge_index.numel()
        or not _within(edge_index, len(x))
    ):
        raise NotCovered("edge_index is empty or invalid")
    sender, receiver = edge_index.long()
    return sender, receiver


def _attend(layer: Any, backend: str, blocks: Blocks, scores: Tensor, values: Tensor) -> Tensor:
    """Scores (nodes, 2, R, H) and values (nodes, H, C) or (nodes, R, H, C) -> (nodes, H, C)."""
    receiver, sender = blocks.pad(scores).permute(2, 0, 4, 3, 1)
    out = relation_attention(
        receiver,
        sender,
        blocks.pad(values).transpose(1, -2),
        blocks.edges,
        negative_slope=layer.negative_slope,
        dropout=layer.dropout if layer.training else 0.0,
        backend=backend,
    )
    return blocks.unpad(out.transpose(1, 2)).to(torch.promote_types(scores.dtype, values.dtype))


def _gat(
    layer: Any,
    backend: str,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Tensor:
    extras = {"edge_attr": edge_attr, "size": size, "return_attention_weights": return_attention_weights}
    sender, receiver = _check(layer, backend, x, edge_index, **extras)
    if layer.add_self_loops:  # Exactly one a node, in place of any that were given.
        node, other = torch.arange(len(x), device=x.device), (sender != receiver).nonzero()[:, 0]
        sender, receiver = (torch.cat([end.index_select(0, other), node]) for end in (sender, receiver))
    blocks = split_into_blocks(sender, receiver, torch.zeros_like(sender), len(x))

    shape = len(x), layer.heads, layer.out_channels
    values = (layer.lin_src if layer.lin is None else layer.lin)(x).view(shape)
    # A block-diagonal matrix scores all heads in one product, in the parameters' dtype as PyG does.
    vectors = torch.cat([layer.att_dst, layer.att_src])
    weight = (
        torch.eye(layer.heads, dtype=vectors.dtype, device=x.device)[:, :, None] * vectors[:, :, None]
    ).flatten(2)
    with torch.autocast(x.device.type, enabled=False):
        scores = (values.flatten(1).to(weight.dtype) @ weight.flatten(0, 1).T).unflatten(1, (2, 1, -1))
    if layer.lin is None:
        targets = (layer.lin_dst(x).view(shape) * layer.att_dst).sum(-1)
        scores = torch.stack([targets[:, None], scores[:, 1]], 1)
    out = _attend(layer, backend, blocks, scores, values)
    out = out.flatten(1) if layer.concat else out.mean(1)
    if layer.res is not None:
        out = out + layer.res(x)
    return out if layer.bias is None else out + layer.bias


def relation_weights(layer: Any) -> Tensor:
    """An RGATConv's (R, in, H C) matrices, from whichever decomposition it keeps."""
    if layer.num_bases is not None:
        return torch.einsum("rb,bio->rio", layer.att, layer.basis)
    if layer.num_blocks is not None:
        return torch.stack([torch.block_diag(*blocks) for blocks in layer.weight])
    return layer.weight


def _rgat(
    layer: Any,
    backend: str,
    x: Any,
    edge_index: Any,
    edge_type: Any = None,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Tensor:
    extras = {"edge_attr": edge_attr, "size": size, "return_attention_weights": return_attention_weights}
    sender, receiver = _check(layer, backend, x, edge_index, **extras)
    typed = (
        isinstance(edge_type, Tensor)
        and edge_type.shape == sender.shape
        and not edge_type.is_floating_point()
    )
    if not typed or not _within(edge_type, layer.num_relations):
        raise NotCovered("edge_type is missing or invalid")
    blocks = split_into_blocks(sender, receiver, edge_type, len(x))

    weight = relation_weights(layer)
    values = (x @ weight.transpose(0, 1).flatten(1)).view(
        len(x), len(weight), layer.heads, layer.out_channels
    )
    score_weight = torch.einsum("rio,soh->isrh", weight, torch.stack([layer.q, layer.k]))
    scores = (x @ score_weight.flatten(1)).unflatten(1, score_weight.shape[1:])
    return layer.update(_attend(layer, backend, blocks, scores, values))
