"""Every op in plain PyTorch, for those who write a backend."""

from amgn_kernels.ops.graph_attention.reference import drop_weights, graph_attention
from amgn_kernels.ops.hop.reference import group_update, node_scores
from amgn_kernels.ops.relation_attention.reference import attention_weights, dropout_mask, relation_attention

__all__ = [
    "attention_weights",
    "drop_weights",
    "dropout_mask",
    "graph_attention",
    "group_update",
    "node_scores",
    "relation_attention",
]
