"""`relation_attention` on the CUDA backend."""

from amgn_kernels.backends import cuda
from amgn_kernels.ops.relation_attention.native import NativeAttention

_attention = NativeAttention(cuda, statistics=True)
attention_forward, attention_backward = _attention.forward, _attention.backward
