"""Other libraries' graph layers, run on the fused op.

An adapter is a module with `recognises(layer)`, `refusal(layer)` and `forward(layer, backend, ...)`.
Its `forward` returns None for a call that it does not cover, and the layer's own code then runs.
"""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import nn

from amgn_kernels.adapters import pyg, self_attention
from amgn_kernels.backends import check_name

M = TypeVar("M", bound=nn.Module)

log = logging.getLogger("amgn_kernels")


def _new_fused(base: type, forward: Callable[..., Any], backend: str) -> Any:
    return object.__new__(_fused_class(base, forward, backend))


@cache
def _fused_class(base: Any, forward: Callable[..., Any], backend: str) -> Any:
    class Fused(base):
        unfused_class = base

        @wraps(base.forward)
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            # What is covered depends on the edges' values, which a trace would freeze.
            tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
            out = None if tracing else forward(self, backend, *args, **kwargs)
            return super().forward(*args, **kwargs) if out is None else out

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _new_fused, (base, forward, backend), self.__getstate__()

    # PyG finds its generated code, and builds a layer's repr, from these names.
    Fused.__name__, Fused.__module__ = base.__name__, base.__module__
    return Fused


def fuse(model: M, *, backend: str = "auto") -> M:
    """Run the supported graph layers of `model` on the fused op. Changes it in place, and returns it.

    Supported: PyG's GATConv and RGATConv, and the GATSelfAttention of DFGN and HGN. A fused layer keeps
    its class, parameters, state dict and results. The "amgn_kernels" logger says what was swapped (INFO),
    what was left and why (WARNING), and which calls ran the layer's own code (DEBUG).
    """
    check_name(backend)
    found = False
    for name, layer in model.named_modules():
        for adapter in (pyg, self_attention):
            if not adapter.recognises(layer):
                continue
            found = True
            label = f"{name or 'the model'} ({type(layer).__name__})"
            base = layer.__class__ = vars(type(layer)).get("unfused_class", type(layer))
            if reason := adapter.refusal(layer):
                log.warning("left %s as it was: %s", label, reason)
            else:
                layer.__class__ = _fused_class(base, adapter.forward, backend)
                log.info("fused %s", label)
    if not found:
        log.warning("found no layer to fuse in %s", type(model).__name__)
    return model
