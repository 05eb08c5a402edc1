"""Fused attention over small multi-relation graphs."""

from amgn_kernels.adapters import fuse
from amgn_kernels.backends import MAX_NODES, BackendUnavailable, backend_for
from amgn_kernels.edges import pack_edge_index, pack_edge_types, pack_masks, unpack_edges
from amgn_kernels.layers import GroupUpdate, RelationAttention
from amgn_kernels.ops.hop_update import group_update
from amgn_kernels.ops.relation_attention import attention_weights, relation_attention

__all__ = [
    "MAX_NODES",
    "BackendUnavailable",
    "GroupUpdate",
    "RelationAttention",
    "attention_weights",
    "backend_for",
    "fuse",
    "group_update",
    "pack_edge_index",
    "pack_edge_types",
    "pack_masks",
    "relation_attention",
    "unpack_edges",
]
