"""`relation_attention` on the C++ backend."""

from amgn_kernels.backends import cpp
from amgn_kernels.ops.relation_attention.native import NativeAttention

_attention = NativeAttention(cpp, statistics=False)
attention_forward, attention_backward = _attention.forward, _attention.backward
