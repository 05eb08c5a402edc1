"""Checking and grouping the edges on a GPU, in few launches and without waiting for the device."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from amgn_kernels.backends.triton.launch import launch_aligned
from amgn_kernels.backends.triton.tiles import Tile
from amgn_kernels.ops.graph_attention.sorted_edges import (
    RECEIVER,
    SENDER,
    SortedEdges,
    check_ends,
    range_error,
)
from amgn_kernels.runtime.torch_private import version

_TILE = Tile(0, 0, 0, warps=4, stages=1)
_BLOCK = 512


# Without `debug`, Triton leaves assertions out.
@triton.jit(
    debug=True,
    do_not_specialize=["given", "count", "first_limit", "second_limit"],
    do_not_specialize_on_alignment=["given_ptr"],
)
def copy_indices(
    given_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    given: tl.tensor,
    count: tl.tensor,
    first_limit: tl.tensor,
    second_limit: tl.tensor,
    ROWS: tl.constexpr,
    COMPARE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """kept[row] = given[row], and then 0, 1, 2... for the added self loops. With COMPARE, it asserts that."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for row in tl.static_range(ROWS):
        index = tl.load(given_ptr + row * given.to(tl.int64) + at, at < given, other=0).to(tl.int64)
        index = tl.where(at < given, index, at - given)
        kept = kept_ptr + row * count.to(tl.int64) + at
        if COMPARE:
            same = tl.load(kept, at < count, other=0) == index
            tl.device_assert(
                same | (at >= count), "edge_index or edge_type was changed through .data or outside torch"
            )
        else:
            # Clamped, so that no kernel reads out of bounds before the error is seen.
            limit = (first_limit if row == 0 else second_limit).to(tl.int64)
            clamped = tl.maximum(tl.minimum(index, limit - 1), 0)
            tl.device_assert((clamped == index) | (at >= count), "edge_index or edge_type is out of range")
            tl.store(kept, clamped.to(tl.int32), at < count)


@triton.jit(do_not_specialize=["nodes", "edges", "halvings"])
def index_groups(
    ascending_ptr: tl.tensor,
    wide_order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    halvings: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """starts[n] = how many of the sorted nodes are below n, by bisection. The order is narrowed to int32."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(order_ptr + at, tl.load(wide_order_ptr + at, at < edges, other=0).to(tl.int32), at < edges)
    if tl.program_id(0).to(tl.int64) * BLOCK <= nodes:
        below = tl.zeros((BLOCK,), tl.int64)
        for step in range(halvings):
            further = below + (1 << (halvings - 1 - step))
            inside = further <= edges
            below = tl.where(
                inside & (tl.load(ascending_ptr + further - 1, inside, other=0) < at), further, below
            )
        tl.store(starts_ptr + at, below.to(tl.int32), at <= nodes)


def _copy(given: Tensor, kept: Tensor, limits: tuple[int, int], *, compare: bool = False) -> Tensor:
    if count := kept.shape[-1]:
        arguments = given.contiguous(), kept, given.shape[-1], count, *limits
        launch_aligned(copy_indices, -(-count // _BLOCK), _TILE, arguments, (given.ndim, compare, _BLOCK))
    return kept


def checked_types(edge_type: Tensor, types: int) -> Tensor:
    """(edges,) int32."""
    if edge_type.is_cpu and (error := range_error("edge_type", edge_type, types)):
        raise error
    return _copy(edge_type, edge_type.new_empty(edge_type.shape, dtype=torch.int32), (types, types))


class Grouping(NamedTuple):
    starts: Tensor  # (nodes + 1,): where each node's edges start in `order`
    order: Tensor  # (edges,)
    own: Tensor  # (edges,): the node of each edge
    other: Tensor  # (edges,): the node at its other end


def group(own: Tensor, other: Tensor, nodes: int) -> Grouping:
    (edges,) = own.shape
    starts, order = own.new_empty(nodes + 1), own.new_empty(edges)
    arguments = *own.sort(stable=True), starts, order, nodes, edges, edges.bit_length()
    launch_aligned(index_groups, max(nodes, edges) // _BLOCK + 1, _TILE, arguments, (_BLOCK,))
    return Grouping(starts, order, own, other)


class Edges(SortedEdges):
    def __init__(self, edge_index: Tensor, senders: int, receivers: int, loops: int) -> None:
        super().__init__(edge_index, senders, receivers, loops)
        if edge_index.is_cpu:
            check_ends(edge_index, senders, receivers)
        kept = edge_index.new_empty((*edge_index.shape[:-1], self.count), dtype=torch.int32)
        self.ends = _copy(edge_index, kept, self.nodes)
        self.rows: tuple[Tensor, ...] = self.ends.unbind() if kept.ndim == 2 else (kept, kept)
        self._version = version(edge_index)
        self._groups: dict[int, Grouping] = {}

    def is_copy_of(self, edge_index: Tensor) -> bool:
        if edge_index.is_cpu:
            return super().is_copy_of(edge_index)
        if self._version is None or self._version != version(edge_index):
            return False
        # A write through `.data` leaves the version as it was, and the host cannot see it without waiting.
        _copy(edge_index, self.ends, self.nodes, compare=True)
        return True

    def grouping(self, end: int) -> Grouping:
        """The edges by sender or by receiver. They are sorted the first time that they are needed."""
        if end not in self._groups:
            self._groups[end] = group(self.rows[end], self.rows[1 - end], self.nodes[end])
        return self._groups[end]


class PackedEdges(Edges):
    """Edges that were sorted by an operator of their own, as they are under torch.compile."""

    def __init__(self, packed: Tensor, edge_index: Tensor, senders: int, receivers: int, loops: int) -> None:
        SortedEdges.__init__(self, edge_index, senders, receivers, loops)
        ends, *parts = packed.split([2 * self.count, senders + 1, self.count, receivers + 1, self.count])
        self.ends = ends.view(2, self.count)
        self.rows = self.ends.unbind()
        self._groups = {
            end: Grouping(parts[2 * end], parts[2 * end + 1], self.rows[end], self.rows[1 - end])
            for end in (SENDER, RECEIVER)
        }


def pack(edges: Edges) -> Tensor:
    """What `PackedEdges` reads."""
    return torch.cat([edges.ends.flatten(), *edges.grouping(SENDER)[:2], *edges.grouping(RECEIVER)[:2]])
