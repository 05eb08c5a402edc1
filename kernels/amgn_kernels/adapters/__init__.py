"""Other libraries' graph layers, run on the fused ops.

An adapter has `recognises(layer)`, and `select(layer)`, which returns a `forward(layer, backend, ...)`.
Either of the last two raises `NotCovered` to have the layer's own code run: `select` always, and `forward`
for one call.
"""

from collections.abc import Iterator
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from amgn_kernels.adapters import bellman_ford, dense, gat_conv_e, pyg, self_attention
from amgn_kernels.adapters.common import Forward, NotCovered, check_not_overridden, core_class, methods_of
from amgn_kernels.adapters.report import Calls, FusionReport, LayerReport, log
from amgn_kernels.adapters.settings import SETTINGS, check_unchanged, remember, watched_names
from amgn_kernels.adapters.unrecognised import looks_like_attention, passes_messages
from amgn_kernels.backends import check_name
from amgn_kernels.runtime.torch_private import entry_point, is_exporting, is_transformed

__all__ = ["NotCovered", "fuse", "fusion_report", "register_adapter", "unfuse"]

M = TypeVar("M", bound=nn.Module)

_ADAPTERS = (pyg, bellman_ford, gat_conv_e, dense, self_attention)
_registered: dict[type, Forward] = {}


def fuse(model: M, *, backend: str = "auto") -> M:
    """Run the supported graph layers of `model` on the fused ops. Changes it in place, and returns it.

    A fused layer keeps its class, parameters, state dict and results. The "amgn_kernels" logger warns once of
    each graph layer that is left as it was, and once for each reason that makes a fused layer run its
    original code.

    Args:
        model: Any module. Supported layers are PyG's GATConv, GATv2Conv, TransformerConv, RGATConv,
            DenseGATConv, HGTConv, HANConv, RGCNConv and FastRGCNConv, the GeneralizedRelationalConv of
            NBFNet, ULTRA and GFM-RAG, the GATConvE of QA-GNN and GreaseLM, pyGAT's GraphAttentionLayer, the
            GATSelfAttention of DFGN and HGN, and those given to `register_adapter`.
        backend: "auto", or the name of the backend that must run.

    Returns:
        `model`.
    """
    check_name(backend)
    layers = list(_graph_layers(unfuse(model)))
    for name, layer in layers:
        label = f"{name or 'the model'} ({type(layer).__name__})"
        try:
            forward = _select(layer)
        except NotCovered as reason:
            log.warning("left %s as it was: %s", label, reason)
            continue
        watched = _watched(layer)
        # A parametrization's class must stay outermost, where torch looks for it.
        base: Any = type_before_parametrizations(layer)
        core = core_class(base, _registered_class(layer))
        layer.__class__ = _rebased(type(layer), base, _fused_class(base, forward, backend, core))
        if watched is not None:
            remember(layer, watched)
        layer.__dict__["_fusion_calls"] = Calls(label)
        log.info("fused %s", label)
    if not layers:
        log.warning("found no layer to fuse in %s", type(model).__name__)
    return model


def unfuse(model: M) -> M:
    """Give every fused layer of `model` its own code back. Changes it in place, and returns it."""
    for layer in model.modules():
        if _is_fused(layer):
            _restore(layer)
    return model


def fusion_report(model: nn.Module) -> FusionReport:
    """How each graph layer of `model` has run since `fuse`.

    Returns:
        A list that prints as a table. Each entry has `name`, `kind`, `fused_calls`, `original_calls` and
        `reasons`. Under torch.compile, a call is counted when it is traced.
    """
    report = FusionReport()
    for name, layer in _graph_layers(model):
        if _is_fused(layer):
            calls = layer.__dict__["_fusion_calls"]
            report.append(
                LayerReport(
                    name, type(layer).__name__, calls.fused, calls.original.total(), tuple(calls.original)
                )
            )
            continue
        try:
            _select(layer)
            reason = "fuse() has not been called on it"
        except NotCovered as refusal:
            reason = str(refusal)
        report.append(LayerReport(name, type(layer).__name__, 0, None, (reason,)))
    return report


def register_adapter(layer_class: type[nn.Module], forward: Forward) -> None:
    """Teach `fuse` a layer of your own. This takes precedence over a built-in adapter.

    Args:
        layer_class: The class to fuse. A subclass counts unless it overrides one of the class's methods,
            other than by wrapping `super().forward`.
        forward: Called as `forward(layer, backend, *args, **kwargs)` in place of the layer's own. It passes
            `backend` on to the op, and raises `NotCovered("why")` for a call that should run the original
            code. A fused model can be pickled if this function can.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, nn.Module) and callable(forward)):
        raise TypeError("register_adapter takes a subclass of nn.Module, and then a function")
    _registered[layer_class] = forward


def _is_fused(layer: nn.Module) -> bool:
    return hasattr(type(layer), "unfused_class")


def _rebased(kind: Any, old: type, new: type) -> Any:
    """`new` in place of `old`, under copies of any classes that were put on top of it at run time."""
    if kind is old or not issubclass(kind, old):
        return new if kind is old else kind
    members = {name: value for name, value in vars(kind).items() if name not in ("__dict__", "__weakref__")}
    return type(kind)(kind.__name__, tuple(_rebased(base, old, new) for base in kind.__bases__), members)


def _restore(layer: Any) -> Any:
    fused = next(kind for kind in type(layer).__mro__ if "unfused_class" in vars(kind))
    layer.__class__ = _rebased(type(layer), fused, layer.unfused_class)
    del layer.__dict__["_fusion_calls"]
    layer.__dict__.pop(SETTINGS, None)
    return layer


def _is_recognised(layer: nn.Module) -> bool:
    return _is_fused(layer) or isinstance(layer, tuple(_registered)) or _adapter(layer) is not None


def _graph_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Those that an adapter knows or that pass messages, and the innermost that only look like attention."""
    known = {layer for layer in model.modules() if _is_recognised(layer) or passes_messages(layer)}
    found = known | {layer for layer in model.modules() if looks_like_attention(layer)}
    for name, layer in model.named_modules():
        if layer in known or (
            layer in found and not any(part in found for part in layer.modules() if part is not layer)
        ):
            yield name, layer


def _registered_class(layer: nn.Module) -> type | None:
    return next((kind for kind in type(layer).__mro__ if kind in _registered), None)


def _adapter(layer: nn.Module) -> Any:
    return next((adapter for adapter in _ADAPTERS if adapter.recognises(layer)), None)


def _select(layer: nn.Module) -> Forward:
    if kind := _registered_class(layer):
        check_not_overridden(layer, kind, methods_of(kind))
        return _registered[kind]
    if adapter := _adapter(layer):
        return adapter.select(layer)
    what = "looks like graph attention" if looks_like_attention(layer) else "passes messages"
    raise NotCovered(f"it {what}, but no adapter knows it; see register_adapter")


def _watched(layer: nn.Module) -> set[str] | None:
    """What may not change. A registered adapter is trusted to follow all but the layer's methods."""
    if kind := _registered_class(layer):
        return methods_of(kind)
    family = getattr(_adapter(layer), "FAMILY", None)
    return family and watched_names(layer, family)


def _check_context(layer: Any) -> None:
    """A saved graph should run without this package, and the kernels have no rules for torch.func."""
    if is_exporting() or torch.jit.is_tracing():
        raise NotCovered("it is being exported or traced")
    if is_transformed():
        raise NotCovered("it is under torch.func or forward-mode differentiation")
    if "parametrizations" in layer._modules and list(layer.parametrizations.buffers()):
        # Such as spectral_norm, which takes a step whenever its weight is read.
        raise NotCovered("one of its own weights has a parametrization that keeps state")


def _new_fused(base: type, forward: Forward, backend: str, core: type | None = None) -> Any:
    layer = object.__new__(_fused_class(base, forward, backend, core or base))
    layer.__dict__["_fusion_calls"] = Calls(base.__name__)
    return layer


@cache
def _fused_class(base: Any, fused_forward: Forward, backend: str, core: Any) -> Any:
    """A subclass of `base` in which `fused_forward` stands in for the `forward` of `core`."""
    # The built-in adapters look for changes themselves, once they know that they want the call.
    is_registered = not getattr(fused_forward, "__module__", "").startswith(__name__)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            _check_context(self)
            if is_registered:
                check_unchanged(self)
            out = fused_forward(self, backend, *args, **kwargs)
        except NotCovered as reason:
            self._fusion_calls.count(reason.args[0] if reason.args else "its adapter declined")
        else:
            self._fusion_calls.count(None)
            return out
        return core.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: Any) -> Any:
        return _new_fused, (base, fused_forward, backend, core), self.__getstate__()

    def prepare_scriptable(self: Any) -> Any:
        self._fusion_calls.count("TorchScript compiles it, and unfuses it in any model around it")
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return _restore(twin)

    # torch.compile limits the recompilations of each code object, so classes must not share one.
    forward.__code__ = forward.__code__.replace(co_name=f"fused_{base.__name__}")
    # PyG finds its generated code by a class's module and name.
    inner = {"forward": wraps(core.forward)(entry_point(forward)), "__module__": core.__module__}
    members = {
        "unfused_class": base,
        "fused_core": core,
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": prepare_scriptable,
        "__module__": base.__module__,
    }
    # PyG would replace an inherited `propagate` when a copy is made, but leaves a class's own.
    if getattr(vars(base).get("propagate"), "__module__", None) == base.__module__:
        members["propagate"] = base.propagate
    if core is base:
        return type(base)(base.__name__, (base,), inner | members)
    # The second base comes just before `core` in the order of classes, so `super().forward` finds it.
    return type(base)(base.__name__, (base, type(core)(core.__name__, (core,), inner)), members)
