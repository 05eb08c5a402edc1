"""Noticing that a layer has changed since `fuse` compared it with its adapter."""

from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from amgn_kernels.adapters.common import NotCovered, is_unhooked, wraps_super

SETTINGS = "_fusion_settings"

_PLAIN = (bool, int, float, str, type(None))
_LIBRARIES = ("torch.", "torch_geometric.", "builtins")
_NOT_IN_A_CALL = ("__init__", "__repr__", "extra_repr", "reset_parameters")


class Family(NamedTuple):
    """A kind of layer that projects copy, as its adapter sees it."""

    title: str
    reads: tuple[str, ...]  # The attributes that the adapter reads.
    calls: tuple[str, ...] = ()  # The parts that it runs as they are, which may therefore change.


def own_code(layer: nn.Module) -> Iterator[CodeType]:
    """The code of its methods, without what it inherits from torch or PyG."""
    pending = [
        method.__code__
        for kind in type(layer).__mro__
        if not kind.__module__.startswith(_LIBRARIES)
        for name, method in vars(kind).items()
        if isinstance(method, FunctionType)
        and name not in _NOT_IN_A_CALL
        and not (name == "forward" and wraps_super(method))
        and method.__module__ == kind.__module__
    ]
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def read_names(layer: nn.Module) -> set[str]:
    """Every attribute that its own code may read."""
    return {name for code in own_code(layer) for name in code.co_names} - {"training", "forward"}


def _describe(value: Any, names: tuple[str, ...]) -> Any:
    """What a probe's verdict depends on. It survives copying and pickling, and leaves out tensors' values."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return "a tensor"
    if isinstance(value, MethodType):
        value = value.__func__
    if isinstance(value, FunctionType):
        return value.__code__.co_name, value.__code__.co_firstlineno
    if isinstance(value, nn.ParameterList):
        return len(value)
    if isinstance(value, nn.Module):
        own = [held for name, held in vars(value).items() if name[0] != "_" and name != "training"]
        return type(value).__name__, is_unhooked(value), _describe([*own, *value.children()], names)
    if isinstance(value, list | tuple):
        return [_describe(item, names) for item in value]
    if isinstance(value, dict):
        return [item for item in value.values() if isinstance(item, _PLAIN)]
    # Such as a configuration, of which the layer's code reads some fields.
    fields = [getattr(value, name, None) for name in names]
    return getattr(value, "__name__", type(value).__name__), [f for f in fields if isinstance(f, _PLAIN)]


def _read(layer: Any, name: str) -> Any:
    if name == "forward":  # The one that the adapter stands in for.
        return layer.fused_core.forward
    return getattr(layer, name, None)


def watched_names(layer: nn.Module, family: Family) -> set[str]:
    """All that its code or its adapter reads."""
    return read_names(layer).union(family.reads).difference(family.calls)


def remember(layer: nn.Module, read: Collection[str]) -> None:
    """Keep, on a fused layer, the state of its `forward` and of these attributes."""
    names = tuple(sorted(read))
    # Weights may hold anything, since a probe's are random. What every module has is not this one's own.
    weights = [name for name in names if isinstance(getattr(layer, name, None), nn.Parameter)]
    watched = [name for name in names if name not in (*dir(nn.Module), *weights) and hasattr(layer, name)]
    vars(layer)[SETTINGS] = (
        names,
        {name: _describe(_read(layer, name), names) for name in ("forward", *watched)},
    )


def check_unchanged(layer: nn.Module) -> None:
    """Decline a call of a fused layer that is no longer as `remember` found it."""
    if "_fusion_calls" not in layer.__dict__:  # A probe's copy.
        return
    if SETTINGS not in layer.__dict__:
        raise NotCovered("an earlier release fused it; call fuse() again to have it checked")
    names, settings = layer.__dict__[SETTINGS]
    for name, before in settings.items():
        if _describe(_read(layer, name), names) != before:
            raise NotCovered(f"its `{name}` changed after fuse(); call fuse() again to have it checked")
