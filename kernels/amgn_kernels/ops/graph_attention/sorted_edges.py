"""An edge_index, checked and grouped by node, and shared between the calls that get the same tensor."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.ops.graph_attention.reference import with_self_loops

SENDER, RECEIVER = 0, 1  # The rows of an edge_index.
MAX_COUNT = 2**31 - 1  # Edges and nodes are numbered in int32.

_MAX_KEPT = 64  # A heterogeneous model passes one edge_index for each edge type to every layer.
_kept: dict[tuple[Any, ...], tuple[weakref.ref[Tensor], "SortedEdges"]] = {}
_lock = threading.Lock()


class SortedEdges:
    """A backend's own copy of the edges, which later changes to the caller's tensor cannot reach.

    An (edges,) `edge_type` is taken too, as one row of ends whose nodes are the types.
    """

    ends: Tensor  # (2, count) int32, with the added self loops last

    def __init__(self, edge_index: Tensor, senders: int, receivers: int, loops: int) -> None:
        self.nodes, self.loops, self.count = (senders, receivers), loops, edge_index.shape[-1] + loops
        if max(self.count, senders, receivers) > MAX_COUNT:
            raise ValueError(f"a graph may have at most {MAX_COUNT:,} edges, and as many nodes")
        if self.count and not senders * receivers:
            if edge_index.ndim == 1:
                raise IndexError("edge_type has entries, but there are no types")
            raise IndexError(
                f"edge_index has edges, but there are {senders} senders and {receivers} receivers"
            )

    def is_copy_of(self, edge_index: Tensor) -> bool:
        """Whether the tensor that these edges came from is unchanged. On a GPU this waits for the device."""
        return bool((self.ends[..., : edge_index.shape[-1]] == edge_index).all())


class CheckedEdges(SortedEdges):
    """For a registered backend: the edges in the caller's order, with every index known to be in range."""

    def __init__(self, edge_index: Tensor, senders: int, receivers: int, loops: int) -> None:
        super().__init__(edge_index, senders, receivers, loops)
        check_ends(edge_index, senders, receivers)
        self.ends = (
            with_self_loops(edge_index.int(), loops) if loops else edge_index.to(torch.int32, copy=True)
        )


def check_ends(edge_index: Tensor, senders: int, receivers: int) -> None:
    """Raise IndexError for a node that does not exist. On a GPU this waits for the device."""
    names = (
        ["edge_type"]
        if edge_index.ndim == 1
        else [f"the {end} in edge_index" for end in ("senders", "receivers")]
    )
    for name, ends, count in zip(names, torch.atleast_2d(edge_index), (senders, receivers), strict=False):
        if ends.numel() and (error := range_error(name, ends, count)):
            raise error


def range_error(name: str, indices: Tensor, count: int) -> IndexError | None:
    """The error for indices that are not all in range(count). On a GPU this waits for the device."""
    least, most = (int(bound) for bound in indices.aminmax())
    if least >= 0 and most < count:
        return None
    return IndexError(f"{name} must lie in 0..{count - 1}, got {least}..{most}")


def edges_on(
    module: Any, edge_index: Tensor, counts: tuple[int, int, int], packed: Tensor | None = None
) -> Any:
    """The sorted edges that a backend's `module` takes, given the counts of senders, receivers and loops."""
    if packed is not None:
        return module.PackedEdges(packed, edge_index, *counts)
    return sorted_edges(getattr(module, "Edges", CheckedEdges), edge_index, *counts)


def sorted_edges(
    kind: type[SortedEdges], edge_index: Tensor, senders: int, receivers: int, loops: int
) -> Any:
    """The `kind` of sorted edges for this tensor, from an earlier call if it has not changed since."""
    stream = None
    if edge_index.is_cuda:
        if torch.cuda.is_current_stream_capturing():  # A replay may find other edges in the same tensor.
            return kind(edge_index, senders, receivers, loops)
        stream = torch.cuda.current_stream(edge_index.device).cuda_stream
    key = id(edge_index), edge_index.shape, senders, receivers, loops, kind, stream
    kept = _kept.get(key)
    if kept is not None and kept[0]() is edge_index and kept[1].is_copy_of(edge_index):
        return kept[1]
    edges = kind(edge_index, senders, receivers, loops)
    with _lock:
        _kept[key] = weakref.ref(edge_index, lambda _, forget=_kept.pop: forget(key, None)), edges  # type: ignore[misc]
        if len(_kept) > _MAX_KEPT:
            _kept.pop(next(iter(_kept.copy())), None)  # A dying tensor may remove its entry at any moment.
    return edges
