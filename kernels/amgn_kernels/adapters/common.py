"""What the adapters share: the way to decline, checks of a call, and projections."""

import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from amgn_kernels.backends import choose
from amgn_kernels.ops.graph_attention.op import choose_graph_backend
from amgn_kernels.ops.projection import op as projection

Forward = Callable[..., Any]  # forward(layer, backend, *the layer's arguments)

_LINEARS = (("torch.nn.modules.linear", "Linear"), ("torch_geometric.nn.dense.linear", "Linear"))
_GENERATED_BY_PYG = {"collect", "edge_collect"} | {
    prefix + name for name in ("propagate", "edge_updater") for prefix in ("", "_orig_", "_jinja_")
}


class NotCovered(Exception):
    """An adapter raises this, with the reason, to have the layer's own code run."""


def methods_of(*kinds: type) -> set[str]:
    """`forward`, and the other methods that these classes define."""
    found = {
        name for kind in kinds for name, value in vars(kind).items() if callable(value) and name[:2] != "__"
    }
    return {"forward"} | found - _GENERATED_BY_PYG


def wraps_super(method: Any) -> bool:
    """Whether a `forward` calls the next class's. That one can be fused under it, whatever else it does."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and {"super", "forward"} <= set(code.co_names)


def core_class(kind: Any, known: type | None = None) -> Any:
    """The class whose `forward` an adapter stands in for: `kind`, or the first under any that wrap it.

    The search stops at a `known` class.
    """
    if not wraps_super(kind.forward):
        return kind
    return next(
        base
        for base in kind.__mro__
        if base is known or ("forward" in vars(base) and not wraps_super(base.forward))
    )


def own_forward(layer: nn.Module) -> Callable[..., Any]:
    """That `forward`, of a layer that is not fused."""
    return MethodType(core_class(type(layer)).forward, layer)


def check_not_overridden(layer: nn.Module, kind: type, methods: set[str]) -> None:
    """Decline a layer that, itself or in a subclass of `kind`, has its own form of one of these methods."""
    lineage = type(layer).__mro__
    for overrider in (layer, *lineage[: lineage.index(kind)]):
        for name in sorted(methods.intersection(vars(overrider))):
            if name != "forward" or overrider is layer or not wraps_super(vars(overrider)[name]):
                raise NotCovered(f"it has its own {name}()")


def check_features(
    x: Any, backend: str, ndim: int = 2, *, bitmask: bool = False, op: str = "graph_attention"
) -> None:
    """Decline node features that no fused backend takes."""
    if not isinstance(x, Tensor) or x.ndim != ndim or not x.is_floating_point() or x.layout != torch.strided:
        raise NotCovered(f"the features are not a dense floating-point tensor with {ndim} axes")
    if backend == "auto":
        chosen = (
            choose(backend, x.device, x.dtype)
            if bitmask
            else choose_graph_backend(backend, x.device, x.dtype, op)
        )
        if chosen == "reference":
            raise NotCovered(f"no fused backend runs {x.dtype} on {x.device.type}")


def is_unhooked(module: nn.Module) -> bool:
    return not (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr`, without its slow way round. On a small graph that is a tenth of a call."""
    held = module._parameters
    return held[name] if name in held else getattr(module, name)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its weight says all that it does. A lazy, hooked, quantised or LoRA layer must be called."""
    kind = type(module)
    return (
        (kind.__module__, kind.__name__) in _LINEARS
        and is_unhooked(module)
        and type(parameter(module, "weight")) in (nn.Parameter, Tensor)
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the fastest library for its size."""
    if x.ndim == 2:
        return projection.project(x, [weight], [bias])[0]
    return projection.project(x.flatten(0, -2), [weight], [bias])[0].unflatten(0, x.shape[:-1])


def project(x: Tensor, *modules: Any) -> Sequence[Any]:
    """`module(x)` for each of a layer's linear submodules, and None for a module that is None."""
    present = [module for module in modules if module is not None]
    if all(map(is_plain_linear, present)):
        outs = projection.project(
            x,
            [parameter(module, "weight") for module in present],
            [parameter(module, "bias") for module in present],
        )
    else:
        outs = [module(x) for module in present]
    if len(present) == len(modules):
        return outs
    found = iter(outs)
    return [None if module is None else next(found) for module in modules]


def add_to(out: Tensor, other: Tensor | None) -> Tensor:
    """The sum, in the place of `out` where their dtypes allow. No backward pass may need `out`."""
    if other is None:
        return out
    return out.add_(other) if out.dtype == other.dtype else out + other
