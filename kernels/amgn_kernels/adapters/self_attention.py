"""The GATSelfAttention layer of DFGN and HGN, with the habits that their checkpoints depend on.

Softmax is per sender, values come from the last relation alone, and a node with no edge sends 1/N to all.
"""

import copy
import inspect
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn_kernels.backends import MAX_NODES
from amgn_kernels.edges import MAX_RELATIONS, pack_edge_types
from amgn_kernels.ops.relation_attention import relation_attention

log = logging.getLogger("amgn_kernels")

# Each project's parameters, and which of them scales the values.
_MASK_OF = {
    ("input_state", "adj", "node_mask", "query_vec"): "node_mask",
    ("input_state", "adj", "entity_mask", "adj_mask", "query_vec"): "adj_mask",
}


def recognises(layer: nn.Module) -> bool:
    return any(cls.__name__ == "GATSelfAttention" for cls in type(layer).__mro__)


def refusal(layer: Any) -> str | None:
    if tuple(inspect.signature(layer.forward).parameters) not in _MASK_OF or "forward" in vars(layer):
        return "its forward() is neither DFGN's nor HGN's"
    try:
        if len(layer.W_type) > MAX_RELATIONS:
            return f"it has {len(layer.W_type)} edge types, and the fused op takes {MAX_RELATIONS}"
        return (
            None if _agrees_on_a_probe(layer) else "it computes something other than DFGN's and HGN's layer"
        )
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"it could not be checked against DFGN's and HGN's layer ({error})"


def _agrees_on_a_probe(original: Any) -> bool:
    """Many projects copy this class and change it, so its name proves nothing."""
    with torch.random.fork_rng([]), torch.no_grad():
        layer = copy.deepcopy(original).to("cpu", torch.float64)
        torch.default_generator.manual_seed(0)
        for parameter in layer.parameters():
            parameter.normal_(std=len(parameter) ** -0.5)
        names = tuple(inspect.signature(layer.forward).parameters)
        arguments = {name: torch.rand(2, 9, 1).double() for name in names}
        arguments["input_state"] = torch.randn(2, 9, len(layer.W_type[0])).double()
        arguments["adj"] = torch.randint(len(layer.W_type) + 1, (2, 9, 9)).double()
        arguments["adj"][:, 0] = 0
        arguments["query_vec"] = torch.randn(2, len(layer.qattn_W1[0]) if _gated(layer) else 1).double()
        if "entity_mask" in names:
            arguments["entity_mask"] = arguments["entity_mask"][..., 0]
        for training in (False, True):
            layer.train(training)
            torch.default_generator.manual_seed(1)
            theirs = layer.forward(**arguments)
            torch.default_generator.manual_seed(1)
            ours = forward(layer, "reference", **arguments)
            comparable = isinstance(theirs, Tensor) and ours is not None and theirs.shape == ours.shape
            if not comparable or not torch.allclose(theirs, ours):  # type: ignore[arg-type]
                return False
    return True


def _gated(layer: Any) -> bool:
    return bool(getattr(layer, "q_attn", True))


def forward(layer: Any, backend: str, /, *args: Any, **kwargs: Any) -> Tensor | None:
    call = inspect.signature(layer.forward).bind(*args, **kwargs)
    call.apply_defaults()
    x, adj, query = (call.arguments[name] for name in ("input_state", "adj", "query_vec"))
    mask = call.arguments[_MASK_OF[tuple(call.arguments)]]
    types = adj.clamp(0, len(layer.W_type)).to(torch.uint8)
    if x.shape[1] > MAX_NODES or adj.shape != (*x.shape[:2], x.shape[1]) or not (types == adj).all():
        log.debug("GATSelfAttention ran its own code: the graph is too large, or has an unknown edge type")
        return None

    halves = []  # For each relation (B or 1, 2, D): the sender's score vector, then the receiver's.
    for r, vector in enumerate(layer.a_type):
        gate = ((query @ layer.qattn_W1[r]).relu() @ layer.qattn_W2[r]).sigmoid() if _gated(layer) else 1
        halves.append((vector.T * gate).unflatten(1, (2, -1)))
    if layer.training and layer.dropout:
        states = [F.dropout(x @ weight, layer.dropout) for weight in layer.W_type]
        scores = torch.cat([half @ state.mT for half, state in zip(halves, states, strict=True)], 1)
        values = states[-1]
    else:  # The score vectors can pass through the projections, which leaves only one to apply to the nodes.
        folded = torch.cat(
            [F.linear(half, weight) for half, weight in zip(halves, layer.W_type, strict=True)], 1
        )
        scores, values = folded @ x.mT, x @ layer.W_type[-1]
    if mask is not None:
        values = values * mask

    sender, receiver = scores.unflatten(1, (-1, 2)).movedim(2, 0)[:, :, None]
    edges = pack_edge_types(types.mT)
    out = relation_attention(receiver, sender, values[:, None], edges, normalize="sender", backend=backend)
    isolated = (types.amax(2) == 0).to(values.dtype)
    return (out[:, 0] + (isolated / x.shape[1])[:, None] @ values).to(
        torch.promote_types(x.dtype, values.dtype)
    )
