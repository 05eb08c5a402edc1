"""Listing the edges of a dense adjacency, on the C++ backend. The struct mirrors csrc/graph_abi.h."""

from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from amgn_kernels.backends.abi import fields
from amgn_kernels.backends.cpp import CPU, call


class Adjacency(Structure):
    _fields_ = fields(
        ("entries", c_void_p),
        ("graphs nodes is_float positive_only", c_int64),
        ("bits edge_index", c_void_p),
        ("edges", c_int64),
    )


class ListedAdjacency:
    """The edges of a (graphs, nodes, nodes) adjacency, which are counted at once and listed on request.

    One (nodes, nodes) matrix may stand for all graphs.
    """

    def __init__(self, adj: Tensor, graphs: int, *, positive_only: bool) -> None:
        if adj.dtype not in (torch.float32, torch.bool, torch.uint8):
            adj = adj > 0 if positive_only else adj != 0
        adj, matrices = adj.contiguous(), adj.shape[0] if adj.ndim == 3 else 1
        self._copies = graphs if matrices == 1 else 1
        self._bits = adj.new_empty(adj.numel() // 64 + 1, dtype=torch.int64)
        self._arguments = Adjacency(
            adj.data_ptr(),
            matrices,
            adj.shape[-1],
            adj.dtype == torch.float32,
            positive_only,
            self._bits.data_ptr(),
        )
        call("amgn_mark_edges", self._arguments, CPU)
        self.edges: int = self._arguments.edges * self._copies

    def edge_index(self) -> Tensor:
        """(2, edges), with the nodes of all graphs numbered in turn."""
        edge_index = self._bits.new_empty((2, self._arguments.edges))
        self._arguments.edge_index = edge_index.data_ptr()
        call("amgn_list_edges", self._arguments, CPU)
        if self._copies == 1:
            return edge_index
        starts = torch.arange(self._copies, device=CPU) * self._arguments.nodes
        return (edge_index[:, None] + starts[:, None]).flatten(1)
