"""The host side of group_update."""

from typing import Any

import torch
from torch import Tensor

from amgn_kernels.backends.triton import update_kernels as kernels
from amgn_kernels.backends.triton.launch import aligned, columns_for, launch_aligned, precision
from amgn_kernels.backends.triton.tiles import RESIDENT_DIM, Tile, tile_for
from amgn_kernels.buffers import new_update_outputs
from amgn_kernels.options import Options

_HALVES: int = kernels.HALVES.value


def _width(dim: int) -> int:
    return -(-dim // 16) * 16


def _scalars(count: int, options: Options) -> tuple[Any, ...]:
    return count, len(options.relations), options.packed_relations, options.group_mask, options.slope


def _constants(count: int, dim: int, dtype: torch.dtype, tile: Tile) -> tuple[Any, ...]:
    align = 1 if count % 2 else 2 if count % 16 else 16
    return dim, _width(dim), align, precision(dtype), columns_for(count), tile.rows, tile.depth, tile.outputs


def update_forward(
    nodes: Tensor, edges: Tensor, score: Tensor, proj: Tensor, training: bool, options: Options
) -> tuple[Tensor, Tensor]:
    graphs, count, dim = nodes.shape
    tile = tile_for("update_forward", nodes.element_size(), graphs, count)
    resident = tile.resident and dim <= RESIDENT_DIM
    out, fired = new_update_outputs(nodes, training)
    heard = out if resident else nodes.new_empty(graphs, count, _width(dim))
    launch_aligned(
        kernels.update_forward,
        graphs * -(-count // tile.rows),
        tile,
        (
            aligned(nodes),
            aligned(edges),
            aligned(score),
            aligned(proj),
            out,
            fired,
            heard,
            *_scalars(count, options),
        ),
        (training, resident, *_constants(count, dim, nodes.dtype, tile)),
    )
    return out, fired


def update_backward(
    grad: Tensor, fired: Tensor, nodes: Tensor, edges: Tensor, score: Tensor, proj: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    grad, fired, nodes, edges, score, proj = map(aligned, (grad, fired, nodes, edges, score, proj))
    graphs, count, dim = nodes.shape
    width, relations, scalars = _width(dim), len(options.relations), _scalars(count, options)

    tile = tile_for("update_backward_receivers", nodes.element_size(), graphs, count)
    tiles = -(-count // tile.rows)
    passed = (
        nodes.new_empty(graphs, count, width),
        nodes.new_empty(graphs, count, width),
        nodes.new_empty(graphs, 2 + (3 + tiles) * relations, count, dtype=torch.float32),
    )
    args = (grad, fired, nodes, edges, score, proj, *passed, *scalars)
    launch_aligned(
        kernels.update_backward_receivers,
        graphs * tiles,
        tile,
        args,
        _constants(count, dim, nodes.dtype, tile),
    )

    tile = tile_for("update_backward_senders", nodes.element_size(), graphs, count)
    grad_nodes, factors = torch.empty_like(nodes), nodes.new_empty(graphs * count, width + _HALVES)
    launch_aligned(
        kernels.update_backward_senders,
        graphs * -(-count // tile.rows),
        tile,
        (grad, edges, score, *passed, grad_nodes, factors, *scalars, tiles),
        _constants(count, dim, nodes.dtype, tile),
    )

    # With `out`, autocast leaves the product's dtype alone.
    weights = torch.mm(factors.T, nodes.view(-1, dim), out=nodes.new_empty(width + _HALVES, dim))
    return grad_nodes, weights[width : width + 2 * relations].view(score.shape).clone(), weights[:dim]
