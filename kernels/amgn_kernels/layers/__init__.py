"""Modules that own their weights, and the packers that make their edges."""

from amgn_kernels.layers.modules import AMGNConv, GroupUpdate, HopUpdate, RelationAttention
from amgn_kernels.layers.packing import pack_edge_index, pack_edge_types, pack_masks

__all__ = [
    "AMGNConv",
    "GroupUpdate",
    "HopUpdate",
    "RelationAttention",
    "pack_edge_index",
    "pack_edge_types",
    "pack_masks",
]
