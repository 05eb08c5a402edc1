"""Fused graph attention: over edge lists, and over small multi-relation graphs."""

from amgn_kernels.adapters import NotCovered, fuse, fusion_report, register_adapter, unfuse
from amgn_kernels.backends import BackendUnavailable, backend_for, register_backend
from amgn_kernels.layers import AMGNConv, GroupUpdate, HopUpdate, RelationAttention
from amgn_kernels.layers.packing import pack_edge_index, pack_edge_types, pack_masks
from amgn_kernels.ops.bitmask import MAX_NODES, MAX_RELATIONS, unpack_edges
from amgn_kernels.ops.graph_aggregate.op import graph_aggregate
from amgn_kernels.ops.graph_attention.op import graph_attention
from amgn_kernels.ops.hop.op import group_update, hop_update
from amgn_kernels.ops.relation_attention.op import attention_weights, relation_attention

__all__ = [
    "MAX_NODES",
    "MAX_RELATIONS",
    "AMGNConv",
    "BackendUnavailable",
    "GroupUpdate",
    "HopUpdate",
    "NotCovered",
    "RelationAttention",
    "attention_weights",
    "backend_for",
    "fuse",
    "fusion_report",
    "graph_aggregate",
    "graph_attention",
    "group_update",
    "hop_update",
    "pack_edge_index",
    "pack_edge_types",
    "pack_masks",
    "register_adapter",
    "register_backend",
    "relation_attention",
    "unfuse",
    "unpack_edges",
]
