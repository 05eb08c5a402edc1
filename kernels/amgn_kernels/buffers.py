"""Every op's results in the layouts that it expects, for those who write a backend."""

from amgn_kernels.ops.hop.arguments import new_hop_outputs
from amgn_kernels.ops.relation_attention.buffers import new_attention_grads, new_attention_output

__all__ = ["new_attention_grads", "new_attention_output", "new_hop_outputs"]
