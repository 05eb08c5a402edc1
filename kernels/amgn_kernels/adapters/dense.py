"""Layers that take a dense adjacency matrix: PyG's DenseGATConv, and pyGAT's GraphAttentionLayer."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn_kernels.adapters.common import (
    Forward,
    NotCovered,
    add_to,
    check_features,
    is_plain_linear,
    linear,
    own_forward,
    parameter,
)
from amgn_kernels.adapters.probe import agrees, awkward, features, probing, trials
from amgn_kernels.adapters.settings import Family, check_unchanged
from amgn_kernels.backends import choose
from amgn_kernels.ops.dropout import new_seed
from amgn_kernels.ops.graph_attention.adjacency import ListedAdjacency
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.op import attend
from amgn_kernels.ops.relation_attention.op import attention_weights, relation_attention
from amgn_kernels.runtime.arguments import cast
from amgn_kernels.runtime.torch_private import is_traced

FAMILY = Family("pyGAT's layer", ("W", "a", "leakyrelu", "dropout", "concat"))

_FEW_EDGES = 1000  # With no more than this, starting the work costs more than doing it.
_FEW_NODES = 64  # On a CPU, pyGAT's few operations on this many nodes take less time than a fused call.


def _check_adjacency(adj: Any, nodes: int) -> None:
    if (
        not isinstance(adj, Tensor)
        or adj.layout != torch.strided
        or adj.shape[-2:] != (nodes, nodes)
        or adj.ndim > 3
    ):
        raise NotCovered("adj is not a dense matrix with a row and a column for each node")


def _listed(
    backend: str, x: Tensor, adj: Tensor, graphs: int, *, positive_only: bool
) -> ListedAdjacency | None:
    """The edges, or None where they stay a bitmask: on a GPU or in a trace, their number is not known."""
    if not (x.is_cpu and adj.is_cpu) or is_traced(adj) or choose(backend, x.device, x.dtype) != "cpp":
        return None
    return ListedAdjacency(adj, graphs, positive_only=positive_only)


def _check_density(listed: ListedAdjacency, pairs: int, heads: int, channels: int, backend: str) -> None:
    """Decline past the measured share of linked pairs at which a list is larger, or slower, than a matrix."""
    most = min(0.4 * heads, (64 + channels / 4) / (32 + channels))
    if backend == "auto" and listed.edges > max(_FEW_EDGES, most * pairs):
        raise NotCovered("so many pairs are linked that its dense products are faster")


def _attend_listed(
    values: Tensor, vectors: Tensor, edge_index: Tensor, options: GraphOptions, backend: str
) -> Tensor:
    """(nodes, width) values, with the receivers' and then the senders' score vectors -> (nodes, width)."""
    operands = Operands(values, values, values, vectors, seed=new_seed(options.dropout, values.device))
    return attend(operands, edge_index, options, backend)[0]


def _attend_bitmask(
    values: Tensor, vectors: Tensor, edges: Tensor, options: GraphOptions, backend: str
) -> Tensor:
    """The same for (B, N, N) edges."""
    values = values.view(*edges.shape[:2], options.heads, values.shape[1] // options.heads)
    receiver, sender = (values * vectors[:, None]).sum(4).mT[:, :, :, None]
    out = relation_attention(
        receiver,
        sender,
        values.transpose(1, 2),
        edges,
        negative_slope=options.slope,
        dropout=options.dropout,
        backend=backend,
    )
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


def dense_gat(layer: Any, backend: str, x: Any, adj: Any, mask: Any = None, add_loop: bool = True) -> Tensor:
    x = x[None] if isinstance(x, Tensor) and x.ndim == 2 else x
    check_features(x, backend, 3, bitmask=True)
    graphs, nodes, heads = x.shape[0], x.shape[1], layer.heads
    _check_adjacency(adj, nodes)
    if adj.ndim == 3 and adj.shape[0] not in (1, graphs):
        raise NotCovered("adj has another batch size than the features")
    listed = _listed(backend, x, adj, graphs, positive_only=False)
    if listed is not None:
        _check_density(listed, graphs * nodes * nodes, heads, layer.out_channels, backend)

    lin, vectors = layer.lin, torch.cat([parameter(layer, "att_dst"), parameter(layer, "att_src")])
    values = (
        linear(x.flatten(0, 1), parameter(lin, "weight"), parameter(lin, "bias"))
        if is_plain_linear(lin)
        else lin(x).flatten(0, 1)
    )
    dropout = float(layer.dropout) if layer.training else 0.0
    self_loops = "replace" if add_loop else "keep"
    options = GraphOptions("additive", heads, False, self_loops, float(layer.negative_slope), 1.0, dropout)
    if listed is not None:
        out = _attend_listed(values, vectors, listed.edge_index(), options, backend)
    else:
        edges = (adj != 0).to(torch.uint8)
        if add_loop:
            edges.diagonal(dim1=-2, dim2=-1).fill_(1)
        out = _attend_bitmask(values, vectors, edges.expand(graphs, -1, -1), options, backend)
    out = out if layer.concat else out.view(-1, heads, layer.out_channels).mean(1)
    # The bitmask op's result is a view, whose change in place would cost a copy going backward.
    out = add_to(out, layer.bias) if listed is not None or layer.bias is None else out + layer.bias
    out = out.view(graphs, nodes, out.shape[1])
    return out if mask is None else out * cast(mask.view(-1, nodes, 1), values.dtype)


def recognises(layer: nn.Module) -> bool:
    return any(kind.__name__ == "GraphAttentionLayer" for kind in type(layer).__mro__)


def select(layer: Any) -> Forward:
    if list(inspect.signature(own_forward(layer)).parameters)[1:] != ["adj"] or "forward" in vars(layer):
        raise NotCovered("its forward() is not pyGAT's")
    with probing(layer, torch.float64, FAMILY) as twin:
        for nodes, scale in trials(1e3):
            adj = awkward(nodes, nodes, largest=torch.finfo(torch.float32).max)
            adj[0], adj[1] = 0, 1
            if not agrees(twin, _with_torchs_dropout, features(nodes, len(twin.W), scale=scale), adj):
                raise NotCovered(f"it computes something other than {FAMILY.title}")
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
    if backend == "auto" and x.is_cpu and x.shape[0] <= _FEW_NODES:
        raise NotCovered("its graph is so small that its dense products are faster")
    check_unchanged(layer)
    slope, dropout = float(layer.leakyrelu.negative_slope), float(layer.dropout) if layer.training else 0.0
    listed, nodes = _listed(backend, x, adj, 1, positive_only=True), x.shape[0]
    if listed is None:
        out = relation_attention(
            *_pygat_inputs(layer, x, adj), negative_slope=slope, dropout=dropout, backend=backend
        )[0, 0]
    else:
        _check_density(listed, nodes * nodes, 1, layer.W.shape[1], backend)
        values, options = linear(x, layer.W.T), GraphOptions("additive", 1, slope=slope, dropout=dropout)
        edge_index = listed.edge_index()
        out = _attend_listed(values, layer.a, edge_index, options, backend)
        isolated = (edge_index[1].bincount(minlength=nodes) == 0).nonzero()[:, 0]
        if len(isolated):
            means = F.dropout(values.new_full((len(isolated), nodes), 1 / nodes), dropout) @ values
            out = out.index_add(0, isolated, means)
    return F.elu(out) if layer.concat else out
