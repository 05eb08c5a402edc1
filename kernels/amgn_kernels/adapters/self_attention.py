"""The GATSelfAttention layer of DFGN and HGN, with the habits that their checkpoints depend on.

Softmax is per sender, values come from the last relation alone, and a node with no edge sends 1/N to all.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn_kernels.adapters.common import Forward, NotCovered, check_features, linear
from amgn_kernels.adapters.probe import FEW_NODES, agrees, awkward, features, probing, trials
from amgn_kernels.adapters.settings import Family, check_unchanged
from amgn_kernels.ops.bitmask import MAX_RELATIONS, type_bits
from amgn_kernels.ops.relation_attention.op import relation_attention
from amgn_kernels.runtime.torch_private import assert_async

FAMILY = Family("DFGN's and HGN's layer", ("W_type", "a_type", "qattn_W1", "qattn_W2", "q_attn", "dropout"))

# Each project's parameters, and which of them scales the values.
_MASK_OF = {
    ("input_state", "adj", "node_mask", "query_vec"): "node_mask",
    ("input_state", "adj", "entity_mask", "adj_mask", "query_vec"): "adj_mask",
}


def recognises(layer: nn.Module) -> bool:
    return any(kind.__name__ == "GATSelfAttention" for kind in type(layer).__mro__)


@cache
def _signature(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


@torch.compiler.assume_constant_result
def _parameters(kind: Any) -> tuple[str, ...]:
    return _signature(kind)


def select(layer: Any) -> Forward:
    names = _parameters(type(layer))
    if names not in _MASK_OF or "forward" in vars(layer):
        raise NotCovered("its forward() is neither DFGN's nor HGN's")
    with probing(layer, torch.float64, FAMILY) as twin:
        if len(twin.W_type) > MAX_RELATIONS:
            raise NotCovered(f"it has {len(twin.W_type)} edge types, and the fused op takes {MAX_RELATIONS}")
        calls = [_probe(twin, names, nodes, scale) for nodes, scale in trials(1e3)]
        if not all(agrees(twin, forward, **call) for call in (*calls, calls[0] | {_MASK_OF[names]: None})):
            raise NotCovered(f"it computes something other than {FAMILY.title}")
    return forward


def _probe(layer: Any, names: tuple[str, ...], nodes: int, scale: float) -> dict[str, Any]:
    """Arguments in which node 0 sends to no node, and node 1 to all."""
    graphs, types = 2 if nodes == FEW_NODES else 1, len(layer.W_type)
    arguments = {name: awkward(graphs, nodes, 1, largest=7) for name in names}
    arguments["input_state"] = features(graphs, nodes, len(layer.W_type[0]), scale=scale)
    arguments["adj"] = torch.randint(types + 1, (graphs, nodes, nodes)).double()
    arguments["adj"][:, 0], arguments["adj"][:, 1] = 0, types
    arguments["query_vec"] = torch.randn(graphs, len(layer.qattn_W1[0]) if _gated(layer) else 1).double()
    if "entity_mask" in names:
        arguments["entity_mask"] = arguments["entity_mask"][..., 0]
    return arguments


def _gated(layer: Any) -> bool:
    return bool(getattr(layer, "q_attn", True))


def forward(layer: Any, backend: str, /, *args: Any, **kwargs: Any) -> Tensor:
    names = _parameters(type(layer))
    call = dict(zip(names, args, strict=False)) | kwargs
    if len(call) != len(args) + len(kwargs) or any(name not in names for name in kwargs):
        raise NotCovered("its arguments do not fit its signature")
    x, adj, query, mask = call["input_state"], call["adj"], call.get("query_vec"), call.get(_MASK_OF[names])
    check_features(x, backend, 3, bitmask=True)
    if adj.shape != (*x.shape[:2], x.shape[1]) or not adj.numel():
        raise NotCovered("adj does not have a matrix for each graph, or is empty")
    check_unchanged(layer)
    types = adj.clamp(0, len(layer.W_type)).to(torch.uint8)
    known = (types == adj).all()
    if torch.compiler.is_compiling():  # A branch on values would break the graph.
        assert_async(known, "adj holds an edge type that the layer has no weights for")
    elif not known:
        raise NotCovered("adj holds an edge type that it has no weights for")

    halves = []  # For each relation (B or 1, 2, D): the sender's score vector, then the receiver's.
    for r, vector in enumerate(layer.a_type):
        gate = ((query @ layer.qattn_W1[r]).relu() @ layer.qattn_W2[r]).sigmoid() if _gated(layer) else 1
        halves.append((vector.T * gate).unflatten(1, (2, -1)))
    if layer.training and layer.dropout:
        states = [F.dropout(linear(x, weight.T), layer.dropout) for weight in layer.W_type]
        scores = torch.cat([half @ state.mT for half, state in zip(halves, states, strict=True)], 1)
        values = states[-1]
    else:  # The score vectors can pass through the projections, which leaves only one to apply to the nodes.
        folded = torch.cat(
            [F.linear(half, weight) for half, weight in zip(halves, layer.W_type, strict=True)], 1
        )
        scores, values = folded @ x.mT, linear(x, layer.W_type[-1].T)
    if mask is not None:
        values = values * mask

    sender, receiver = scores.unflatten(1, (-1, 2)).movedim(2, 0)[:, :, None]
    edges = type_bits(types.mT)
    out = relation_attention(receiver, sender, values[:, None], edges, normalize="sender", backend=backend)
    isolated = (types.amax(2) == 0).to(values.dtype)
    return (out[:, 0] + (isolated / x.shape[1])[:, None] @ values).to(
        torch.promote_types(x.dtype, values.dtype)
    )
