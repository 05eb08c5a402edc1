"""Comparing a fused layer with its original."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from amgn_kernels import fuse, fusion_report
from amgn_kernels.backends import kernels
from amgn_kernels.ops.graph_aggregate import autograd as aggregate_autograd
from amgn_kernels.ops.graph_attention import autograd
from amgn_kernels.ops.hop import edge_list_cpp
from amgn_kernels.ops.relation_attention import op
from amgn_kernels.runtime.torch_private import COMPILER_TRACES


def randomize(layer):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_(std=0.4)
    return layer


def outcome(layer, *args, run=None, **kwargs):
    """The results, the gradients of all inputs and parameters through all of them, and the buffers."""
    dtype = next(layer.parameters()).dtype
    args, kwargs = tree_map_only(
        torch.Tensor,
        lambda t: t.detach().to(dtype).requires_grad_() if t.is_floating_point() else t,
        (args, kwargs),
    )
    out = (layer if run is None else run)(*args, **kwargs)
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (t * torch.randn(t.shape, generator=generator).to(t)).sum()
        for t in tree_leaves(out)
        if t is not None and t.requires_grad
    )
    leaves = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.requires_grad]
    return (
        out,
        torch.autograd.grad(loss, [*leaves, *layer.parameters()], allow_unused=True),
        list(layer.buffers()),
    )


def calls(model):
    """Each layer's numbers of fused and original calls."""
    return [(layer.fused_calls, layer.original_calls) for layer in fusion_report(model)]


class KernelSpy:
    """Records the backend of each call that reaches a kernel, compiled or not."""

    def __init__(self, monkeypatch):
        self.backends = set()
        for module in (autograd, aggregate_autograd, op):
            monkeypatch.setattr(
                module, "kernels", lambda name, op: self.backends.add(name) or kernels(name, op)
            )
        call = edge_list_cpp.call
        monkeypatch.setattr(edge_list_cpp, "call", lambda *args: self.backends.add("cpp") or call(*args))


def assert_same(layer, target, *args, compiler=None, **kwargs):
    """Against float64, since the original's own float32 sums change order from run to run on a GPU."""
    layer = randomize(layer).to(target.device)
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(target.device), (args, kwargs))
    expected = outcome(copy.deepcopy(layer).double(), *args, **kwargs)
    fused = fuse(copy.deepcopy(layer), backend=target.name)
    run = compiler and torch.compile(fused, backend=compiler, fullgraph=COMPILER_TRACES)
    with pytest.MonkeyPatch.context() as patch:
        spy = KernelSpy(patch)
        found = outcome(fused, *args, run=run, **kwargs)
    assert spy.backends == {target.name} and set(calls(fused)) == {(1, 0)}
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4, check_dtype=False)
    assert list(fused.state_dict()) == list(layer.state_dict())
