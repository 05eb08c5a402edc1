"""Telling that a layer which no adapter knows is a graph layer, so that `fuse` can say that it left it."""

import re

from torch import nn

_NAME = re.compile(r"GAT(?!ED|ING|E$)|Graph\w*Att(n|ention)|^(FA|DNA)Conv$")
_LIBRARY_LAYER = re.compile(r"(torch_geometric\.nn\.dense|dgl\.nn)\..*Conv$")
_MESSAGE_STEPS = ("message", "edge_update")


def passes_messages(layer: nn.Module) -> bool:
    """Whether it is built on PyG's or TorchDrug's base class, or is a convolution of PyG's or DGL's."""
    return any(
        kind.__name__.startswith("MessagePassing")
        or _LIBRARY_LAYER.match(f"{kind.__module__}.{kind.__name__}")
        for kind in type(layer).__mro__
    )


def looks_like_attention(layer: nn.Module) -> bool:
    """By the name of its class, or by a softmax over its messages."""
    if _NAME.search(type(layer).__name__):
        return True
    if getattr(layer, "attention", None) is False:  # PyG's GeneralConv has a softmax that it may not use.
        return False
    codes = (getattr(getattr(type(layer), step, None), "__code__", None) for step in _MESSAGE_STEPS)
    return any(code is not None and "softmax" in code.co_names for code in codes)
