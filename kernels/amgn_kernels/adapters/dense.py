"""Layers that take a dense adjacency matrix: PyG's DenseGATConv, and pyGAT's GraphAttentionLayer."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn_kernels.adapters.common import Forward, NotCovered, agrees, check_features, linear, probing, project
from amgn_kernels.ops.arguments import cast
from amgn_kernels.ops.relation_attention import attention_weights, relation_attention


def _check_adjacency(adj: Any, nodes: int) -> None:
    if (
        not isinstance(adj, Tensor)
        or adj.layout != torch.strided
        or adj.shape[-2:] != (nodes, nodes)
        or adj.ndim > 3
    ):
        raise NotCovered("adj is not a dense matrix with a row and a column for each node")


def dense_gat(layer: Any, backend: str, x: Any, adj: Any, mask: Any = None, add_loop: bool = True) -> Tensor:
    x = x[None] if isinstance(x, Tensor) and x.ndim == 2 else x
    check_features(x, backend, 3, bitmask=True)
    graphs, nodes, heads = x.shape[0], x.shape[1], layer.heads
    _check_adjacency(adj, nodes)
    if adj.ndim == 3 and adj.shape[0] not in (1, graphs):
        raise NotCovered("adj has another batch size than the features")
    edges = (adj != 0).to(torch.uint8)
    if add_loop:
        edges.diagonal(dim1=-2, dim2=-1).fill_(1)

    values = project(layer.lin, x)
    # A block-diagonal matrix scores all heads at both ends in one product.
    vectors = torch.cat([layer.att_dst[0], layer.att_src[0]])
    weight = torch.diag_embed(vectors.mT, dim1=1, dim2=2).view(2 * heads, -1)
    receiver, sender = F.linear(values, weight).view(graphs, nodes, 2, heads, 1).permute(2, 0, 3, 4, 1)
    out = relation_attention(
        receiver,
        sender,
        values.view(graphs, nodes, heads, layer.out_channels).transpose(1, 2),
        edges.expand(graphs, -1, -1),
        negative_slope=layer.negative_slope,
        dropout=layer.dropout if layer.training else 0.0,
        backend=backend,
    ).transpose(1, 2)
    out = out.flatten(2) if layer.concat else out.mean(2)
    out = out if layer.bias is None else out + layer.bias
    return out if mask is None else out * cast(mask.view(-1, nodes, 1), values.dtype)


def recognises(layer: nn.Module) -> bool:
    return any(kind.__name__ == "GraphAttentionLayer" for kind in type(layer).__mro__)


def select(layer: Any) -> Forward:
    if list(inspect.signature(layer.forward).parameters)[1:] != ["adj"] or "forward" in vars(layer):
        raise NotCovered("its forward() is not pyGAT's")
    with probing(layer, torch.float64, "pyGAT's layer") as twin:
        adj = torch.randn(9, 9, dtype=torch.float64).round()
        adj[0] = 0
        x = torch.randn(9, len(twin.W), dtype=torch.float64)
        if not agrees(twin, _with_torchs_dropout, x, adj):
            raise NotCovered("it computes something other than pyGAT's layer")
    return pygat


def _pygat_inputs(layer: Any, x: Tensor, adj: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """relation_attention's arguments. A node with no edge weighs all alike, through a second relation."""
    values = linear(x, layer.W.T)
    receiver, sender = F.pad((layer.a.view(2, -1) @ values.T)[:, None], (0, 0, 0, 1))[:, None, None]
    edges = (adj > 0).to(torch.uint8)
    edges += 2 - 2 * edges.amax(1, keepdim=True)
    return receiver, sender, values[None, None], edges[None]


def _with_torchs_dropout(layer: Any, backend: str, x: Tensor, adj: Tensor) -> Tensor:
    """`pygat` with the original's own random draws, so that the probe sees where a copy applies dropout."""
    receiver, sender, values, edges = _pygat_inputs(layer, x, adj)
    weights = attention_weights(receiver, sender, edges, negative_slope=layer.leakyrelu.negative_slope).sum(2)
    out = F.dropout(weights[0, 0], layer.dropout, layer.training) @ values[0, 0]
    return F.elu(out) if layer.concat else out


def pygat(layer: Any, backend: str, x: Any = None, /, adj: Any = None, **named: Any) -> Tensor:
    if x is None and len(named) == 1:  # Releases call it `input` or `h`.
        x = next(iter(named.values()))
    check_features(x, backend, bitmask=True)
    _check_adjacency(adj, x.shape[0])
    if adj.ndim != 2 or not x.shape[0]:
        raise NotCovered("adj is a batch, or is empty")
    out = relation_attention(
        *_pygat_inputs(layer, x, adj),
        negative_slope=layer.leakyrelu.negative_slope,
        dropout=layer.dropout if layer.training else 0.0,
        backend=backend,
    )[0, 0]
    return F.elu(out) if layer.concat else out
