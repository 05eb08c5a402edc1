"""The host side of hop_update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends.triton.launch import aligned, columns_for, launch_aligned, precision
from amgn_kernels.backends.triton.tiles import RESIDENT_DIM, Tile, tile_for
from amgn_kernels.ops.hop.arguments import Update, new_hop_outputs
from amgn_kernels.ops.hop.triton import backward, forward
from amgn_kernels.ops.hop.triton.group import HALVES
from amgn_kernels.ops.relation_attention.arguments import Options

_HALVES: int = HALVES.value


def _width(dim: int) -> int:
    return -(-dim // 16) * 16


def _group(options: Options) -> tuple[int, int, int]:
    return len(options.relations), options.packed_relations, options.group_mask


def _constants(nodes: Tensor, tile: Tile) -> tuple[Any, ...]:
    _, count, dim = nodes.shape
    align = 1 if count % 2 else 2 if count % 16 else 16
    blocks = tile.rows, tile.depth, tile.outputs
    return dim, _width(dim), align, precision(nodes.dtype), columns_for(count), *blocks


def _align(updates: Sequence[Update]) -> list[Update]:
    return [Update(aligned(score), aligned(proj), options) for score, proj, options in updates]


def hop_forward(
    nodes: Tensor, edges: Tensor, updates: Sequence[Update], training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    nodes, edges, updates = aligned(nodes), aligned(edges), _align(updates)
    graphs, count, dim = nodes.shape
    tile, last = tile_for("forward", nodes, graphs, count), len(updates) - 1
    out, relu_mask, states = new_hop_outputs(nodes, len(updates), training)
    if training:
        outs, masks = (*states, out), tuple(relu_mask)
    else:
        # Row tiles read each other's rows, so they cannot work in place.
        spare = nodes.new_empty(nodes.shape) if last and not tile.per_graph else out
        outs = tuple(spare if (last - u) % 2 else out for u in range(last + 1))
        masks = (edges,) * len(updates)  # Never written.
    resident = tile.resident and not tile.per_graph and dim <= RESIDENT_DIM
    aggregated = out if resident else nodes.new_empty(graphs, count, _width(dim))
    constants = _constants(nodes, tile)

    if tile.per_graph:
        scores, projs, options = zip(*updates, strict=True)
        args = nodes, edges, scores, projs, outs, masks, aggregated, count, options[0].slope
        groups = tuple(number for option in options for number in _group(option))
        launch_aligned(forward.hop_forward, graphs, tile, args, (groups, training, *constants))
        return out, relu_mask, states
    for (score, proj, option), source, target, mask in zip(
        updates, (nodes, *outs), outs, masks, strict=False
    ):
        launch_aligned(
            forward.update_forward,
            graphs * -(-count // tile.rows),
            tile,
            (source, edges, score, proj, target, mask, aggregated, count, *_group(option), option.slope),
            (training, resident, *constants),
        )
    return out, relu_mask, states


def hop_backward(
    grad: Tensor, relu_mask: Tensor, states: Tensor, nodes: Tensor, edges: Tensor, updates: Sequence[Update]
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    grad, edges, scores, projs = aligned(grad), aligned(edges), [], []
    steps = zip(_align(updates), aligned(relu_mask), (aligned(nodes), *aligned(states)), strict=True)
    for update, mask, state in reversed(list(steps)):
        grad, score, proj = _update_backward(grad, mask, state, edges, update)
        scores.append(score)
        projs.append(proj)
    return grad, scores[::-1], projs[::-1]


def _update_backward(
    grad: Tensor, relu_mask: Tensor, nodes: Tensor, edges: Tensor, update: Update
) -> tuple[Tensor, Tensor, Tensor]:
    score, proj, options = update
    graphs, count, dim = grad.shape
    width, relations, scalars = _width(dim), len(score), (count, *_group(options), options.slope)

    tile = tile_for("backward_receivers", nodes, graphs, count)
    tiles = -(-count // tile.rows)
    passed = (
        nodes.new_empty(graphs, count, width),
        nodes.new_empty(graphs, count, width),
        nodes.new_empty(graphs, 2 + (3 + tiles) * relations, count, dtype=torch.float32),
    )
    launch_aligned(
        backward.update_backward_receivers,
        graphs * tiles,
        tile,
        (grad, relu_mask, nodes, edges, score, proj, *passed, *scalars),
        _constants(grad, tile),
    )

    tile = tile_for("backward_senders", nodes, graphs, count)
    grad_nodes = nodes.new_empty(grad.shape)
    lhs, rhs = nodes.new_empty(graphs * count, width + _HALVES), nodes.new_empty(graphs * count, width)
    launch_aligned(
        backward.update_backward_senders,
        graphs * -(-count // tile.rows),
        tile,
        (grad, nodes, edges, score, *passed, grad_nodes, lhs, rhs, *scalars, tiles),
        _constants(grad, tile),
    )

    # With `out`, autocast leaves the product's dtype alone.
    weights = torch.mm(lhs.T, rhs, out=nodes.new_empty(width + _HALVES, width))[:, :dim]
    grad_score = weights[width : width + 2 * relations].clone(memory_format=torch.contiguous_format)
    return grad_nodes, grad_score.view(score.shape), weights[:dim].contiguous()
