"""The host side of hop_update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends.triton.launch import columns_for, launch_aligned, precision
from amgn_kernels.backends.triton.tiles import RESIDENT_DIM, Tile, tile_for
from amgn_kernels.ops.hop.arguments import HALVES, Update, new_hop_outputs
from amgn_kernels.ops.hop.triton import backward, forward
from amgn_kernels.ops.hop.weight_gradients import weight_gradients
from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.runtime.arguments import aligned
from amgn_kernels.runtime.workspace import Part, carve


def _width(dim: int) -> int:
    return -(-dim // 16) * 16


def _group(options: Options) -> tuple[int, int, int]:
    return len(options.relations), options.packed_relations, options.group_mask


def _constants(nodes: Tensor, tile: Tile) -> tuple[Any, ...]:
    _, count, dim = nodes.shape
    align = 1 if count % 2 else 2 if count % 16 else 16
    blocks = tile.rows, tile.depth, tile.outputs
    return dim, _width(dim), align, precision(nodes.dtype), columns_for(count), *blocks


def _planes(stack: Tensor) -> tuple[Any, ...]:
    planes, size = stack.shape
    return tuple(Part(stack, u * size) for u in range(planes))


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
        outs, masks = (*_planes(states), out), _planes(relu_mask)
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
    grad, edges, updates = aligned(grad), aligned(edges), _align(updates)
    masks, inputs = _planes(aligned(relu_mask)), (aligned(nodes), *_planes(aligned(states)))
    graphs, count, dim = nodes.shape
    width, height = _width(dim), graphs * count
    first, second = (tile_for(f"backward_{end}", nodes, graphs, count) for end in ("receivers", "senders"))
    tiles, relations = -(-count // first.rows), max(len(update.options.relations) for update in updates)
    plane, tall_plane = height * width, height * (width + HALVES)
    left, right, grad_projected, grad_aggregated, spare, statistics = carve(
        nodes,
        len(updates) * tall_plane,
        len(updates) * plane,
        plane,
        plane,
        height * dim * (len(updates) > 1),
        height * (2 + (3 + tiles) * relations) * 4 // nodes.itemsize,
    )
    passed = grad_projected, grad_aggregated, statistics.holding(torch.float32)
    grad_nodes, constants = (
        nodes.new_empty(nodes.shape),
        [_constants(nodes, tile) for tile in (first, second)],
    )
    source: Tensor | Part = grad
    for u, (score, proj, options) in reversed(list(enumerate(updates))):
        target, scalars = spare if u % 2 else grad_nodes, (count, *_group(options), options.slope)
        launch_aligned(
            backward.update_backward_receivers,
            graphs * tiles,
            first,
            (source, masks[u], inputs[u], edges, score, proj, *passed, *scalars),
            constants[0],
        )
        results = target, left.after(u * tall_plane), right.after(u * plane)
        launch_aligned(
            backward.update_backward_senders,
            graphs * -(-count // second.rows),
            second,
            (source, inputs[u], edges, score, *passed, *results, *scalars, tiles),
            constants[1],
        )
        source = target
    return grad_nodes, *weight_gradients(nodes, updates, width, left, right)
