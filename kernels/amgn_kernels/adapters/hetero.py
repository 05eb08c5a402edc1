"""PyG's HGTConv and HANConv, whose nodes and edges come in a dict for each type."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.adapters.common import (
    NotCovered,
    check_features,
    is_plain_linear,
    is_unhooked,
    parameter,
    project,
)
from amgn_kernels.adapters.message_passing import check_call, check_edges
from amgn_kernels.ops.bitmask import take
from amgn_kernels.ops.dropout import new_seed
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.checks import plain
from amgn_kernels.ops.graph_attention.op import attend
from amgn_kernels.ops.projection import op as projection
from amgn_kernels.runtime.arguments import cast
from amgn_kernels.runtime.torch_private import assert_async

Edges = Mapping[tuple[str, str, str], Tensor]
Attend = Callable[..., Tensor]

_FEW_VALUES = 1 << 15  # Copying this many numbers costs less than a call of the op from Python.


def _check(layer: Any, backend: str, x_dict: Any, edge_index_dict: Any) -> None:
    if not (isinstance(x_dict, Mapping) and isinstance(edge_index_dict, Mapping) and edge_index_dict):
        raise NotCovered("it did not get a dict of features and a dict with some edge types")
    for x in x_dict.values():
        check_features(x, backend)
    first, *others = edge_index_dict.values()
    check_call(layer, first)
    for edge_index in others:
        check_edges(edge_index)


def _is_pygs(module: Any, name: str) -> bool:
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("torch_geometric.nn.dense.linear", name) and is_unhooked(
        module
    )


def _project_each(module: Any, x_dict: Mapping[str, Tensor], parts: int) -> dict[str, Any]:
    """A HeteroDictLinear's results, each cut into this many parts of its width."""
    if not (_is_pygs(module, "HeteroDictLinear") and all(map(is_plain_linear, module.lins.values()))):
        return {kind: out.tensor_split(parts, 1) for kind, out in module(x_dict).items()}
    found: dict[str, Any] = {}
    for kind, lin in module.lins.items():
        if kind in x_dict:
            weight, bias = parameter(lin, "weight"), parameter(lin, "bias")
            if parts == 1 or (not torch.compiler.is_compiling() and x_dict[kind].numel() < 4 * _FEW_VALUES):
                (out,) = projection.project(x_dict[kind], [weight], [bias])
                found[kind] = out.chunk(parts, 1) if parts > 1 else [out]
                continue
            biases = [None] * parts if bias is None else bias.chunk(parts)
            found[kind] = projection.project(x_dict[kind], weight.chunk(parts), biases)
    return found


def _by_edge_type(rows: list[Tensor], matrices: Tensor) -> Tensor:
    """Each edge type's (senders, width) rows times its (heads, D, D) matrices, one after another."""
    heads, dim = matrices.shape[1:3]
    parts = [
        torch.bmm(own.unflatten(1, (heads, dim)).transpose(0, 1), matrix).transpose(0, 1)
        for own, matrix in zip(rows, matrices.unbind(), strict=True)
    ]
    return torch.cat(parts).flatten(1)


def hgt(layer: Any, backend: str, x_dict: Any, edge_index_dict: Any) -> dict[str, Tensor]:
    """One softmax over all of a node's edges. Each edge type has its own copy of its senders, as in PyG."""
    _check(layer, backend, x_dict, edge_index_dict)
    if not all(_is_pygs(lin, "HeteroLinear") and lin.bias is None for lin in (layer.k_rel, layer.v_rel)):
        raise NotCovered("its k_rel or v_rel is hooked, or is not PyG's own")
    numbers = [layer.edge_types_map[edge_type] for edge_type in edge_index_dict]
    if numbers != sorted(numbers):
        raise NotCovered(
            "its edge types are not in the order of its metadata, and PyG then mixes their weights"
        )
    heads, dim = layer.heads, layer.out_channels // layer.heads
    projected = _project_each(layer.kqv_lin, x_dict, 3)
    sources = [projected[edge_type[0]] for edge_type in edge_index_dict]
    for_keys, for_values = (
        lin.weight.view(heads, -1, dim, dim).transpose(0, 1) for lin in (layer.k_rel, layer.v_rel)
    )
    if len(numbers) < for_keys.shape[0]:
        for_keys, for_values = for_keys[numbers], for_values[numbers]
    priors = torch.cat([layer.p_rel["__".join(edge_type)] for edge_type in edge_index_dict])
    keys = _by_edge_type([own[0] for own in sources], for_keys * priors[..., None, None])
    values = _by_edge_type([own[2] for own in sources], for_values)
    queries = torch.cat([own[1] for own in projected.values()])

    counts = [own[1].shape[0] for own in projected.values()]
    first_receiver = dict(zip(projected, accumulate(counts, initial=0), strict=False))
    first_senders = accumulate((own[0].shape[0] for own in sources), initial=0)
    starts = [
        [[first], [first_receiver[kind[-1]]]]
        for kind, first in zip(edge_index_dict, first_senders, strict=False)
    ]
    shifts = torch.tensor(starts).to(values.device, non_blocking=True)
    edge_index = torch.cat(
        [plain(ends) + shift for ends, shift in zip(edge_index_dict.values(), shifts, strict=True)], 1
    )
    out = attend(
        Operands(queries, keys, values), edge_index, GraphOptions("dot", heads, scale=dim**-0.5), backend
    )[0]

    parts = zip(projected, F.gelu(out).split(counts), strict=True)
    received = {kind: part for kind, part in parts if kind in layer.dst_node_types}
    outs, results = _project_each(layer.out_lin, received, 1), {}
    for kind in received:
        x, (out,) = x_dict[kind], outs[kind]
        if out.shape[1] == x.shape[1]:
            share = layer.skip[kind].sigmoid()
            dtype = torch.promote_types(share.dtype, x.dtype)
            out = torch.lerp(cast(x, dtype), cast(out, dtype), cast(share, dtype))
        results[kind] = out
    return results


def _join_edge_types(layer: Any, stacked: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """HAN's semantic attention over one node type's (edge types, nodes, width) results, and its weights."""
    if stacked is None:
        return None, None
    dtype = torch.promote_types(stacked.dtype, layer.q.dtype)
    stacked = cast(stacked, dtype)
    if not stacked.numel():
        return stacked.view(0, stacked.shape[-1]), None
    if is_plain_linear(layer.k_lin):
        # The only type's weight is 1 whatever its score, so one node is enough to give its zero gradients.
        scored = stacked if stacked.shape[0] > 1 else stacked[:, :1].detach()
        keys = project(scored.flatten(0, 1), layer.k_lin)[0].unflatten(0, scored.shape[:2])
    else:
        keys = layer.k_lin(stacked)
    weights = (layer.q * keys.tanh().mean(1)).sum(1).softmax(0)
    return cast((weights[None] @ stacked.flatten(1)).view(stacked.shape[1:]), dtype), weights


def _are_few(nodes: dict[str, Tensor], edges: Edges) -> bool:
    copied = sum(
        nodes[kind[0]].numel() + nodes[kind[-1]].numel() + 8 * ends.numel() for kind, ends in edges.items()
    )
    return len(edges) > 2 and copied < _FEW_VALUES * len(edges)


def _each_in_turn(layer: Any, nodes: dict[str, Tensor], edges: Edges, attend_to: Attend) -> dict[str, Tensor]:
    """Each node type's (edge types, nodes, width) results."""
    received: dict[str, list[Tensor]] = {}
    for edge_type, edge_index in edges.items():
        (source, _, target), name = edge_type, "__".join(edge_type)
        weight = torch.cat([layer.lin_dst[name], layer.lin_src[name]])
        received.setdefault(target, []).append(
            attend_to(edge_index, nodes[target], nodes[source], nodes[source], weight)
        )
    return {kind: torch.stack(outs) if len(outs) > 1 else outs[0][None] for kind, outs in received.items()}


def _all_at_once(layer: Any, nodes: dict[str, Tensor], edges: Edges, attend_to: Attend) -> dict[str, Tensor]:
    """The same in one call, in which each edge type has its own copy of its nodes. That suits few nodes."""
    order = sorted(edges, key=lambda edge_type: edge_type[-1])
    parts = [nodes[edge_type[end]] for end in (0, -1) for edge_type in order]
    vectors = torch.cat(
        [side["__".join(edge_type)] for side in (layer.lin_src, layer.lin_dst) for edge_type in order]
    )
    rows, sizes, device = torch.cat(parts), [len(part) for part in parts], vectors.device
    counts = torch.tensor([*sizes, *(edges[edge_type].shape[1] for edge_type in order)]).to(
        device, non_blocking=True
    )
    limits, lengths = counts[: len(sizes)].view(2, -1), counts[len(sizes) :]
    own = torch.repeat_interleave(counts[: len(sizes)], output_size=len(rows))
    senders = sum(sizes[: len(order)])
    scores = (rows.unflatten(1, vectors.shape[1:]) * take(vectors, own)).sum(2)
    keys, queries = scores.split([senders, len(rows) - senders])
    edge_index = torch.cat([plain(edges[edge_type]) for edge_type in order], 1)
    kind = torch.repeat_interleave(lengths, output_size=edge_index.shape[1])
    # Unchecked, a bad index could pass for a node of another type.
    assert_async(((edge_index >= 0) & (edge_index < limits[:, kind])).all(), "edge_index is out of range")
    out = attend_to(edge_index + (limits.cumsum(1) - limits)[:, kind], queries, keys, rows[:senders], None)
    targets = Counter(edge_type[-1] for edge_type in order)
    outs = out.split([count * len(nodes[target]) for target, count in targets.items()])
    return {
        target: part.view(count, *nodes[target].shape)
        for (target, count), part in zip(targets.items(), outs, strict=True)
    }


def han(
    layer: Any,
    backend: str,
    x_dict: Any,
    edge_index_dict: Any,
    return_semantic_attention_weights: bool = False,
) -> Any:
    """GAT's attention for each edge type, and then attention over the types."""
    _check(layer, backend, x_dict, edge_index_dict)
    nodes = {kind: project(x, layer.proj[kind])[0] for kind, x in x_dict.items()}
    dropout = float(layer.dropout) if layer.training else 0.0
    options = GraphOptions("additive", layer.heads, slope=float(layer.negative_slope), dropout=dropout)

    def attend_to(
        edge_index: Tensor, queries: Tensor, keys: Tensor, values: Tensor, weight: Tensor | None
    ) -> Tensor:
        operands = Operands(queries, keys, values, weight, seed=new_seed(dropout, values.device))
        return attend(operands, edge_index, options, backend)[0].relu_()

    at_once = not torch.compiler.is_compiling() and _are_few(nodes, edge_index_dict)
    received = (_all_at_once if at_once else _each_in_turn)(layer, nodes, edge_index_dict, attend_to)
    joined = {kind: _join_edge_types(layer, received.get(kind)) for kind in nodes}
    results, weights = ({kind: pair[part] for kind, pair in joined.items()} for part in (0, 1))
    return (results, weights) if return_semantic_attention_weights else results
