"""`project`: several linear layers on one input, and the choice of a library for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels.backends import cpp
from amgn_kernels.backends.cpp import CPU
from amgn_kernels.ops.projection import cpp as native
from amgn_kernels.ops.projection.joined import JoinedProjection
from amgn_kernels.runtime import onednn
from amgn_kernels.runtime.fallback import needs_reference
from amgn_kernels.runtime.library import define
from amgn_kernels.runtime.torch_private import is_traced

_FEW_PRODUCTS = 1 << 22  # With fewer than this, and a cost for each number moved, torch's quicker start wins.
CACHED_WEIGHTS = 1 << 18  # The C++ kernel does not cut its weights into blocks, so they must stay in cache.


def project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """`F.linear(x, weight, bias)` for up to four pairs, by whichever library is fastest for their size.

    On a CPU, small weights go through one C++ kernel, which reads the (rows, inputs) `x` once and sums its
    gradient while that is in cache. On a GPU, all pairs are one product.
    """
    rows, inputs = x.shape
    outputs = sum([weight.shape[0] for weight in weights])
    # The kernel copies the weights, which pays only if they are small beside the rows.
    few = (rows * (inputs + 32) * outputs < _FEW_PRODUCTS) | (
        rows * (inputs + outputs) < 2 * inputs * outputs
    )
    if traced := is_traced(x):  # A branch on a changing size would compile the model again.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        few = statically_known_true(few)
    if not x.is_cpu and not traced and len(weights) > 1:
        return JoinedProjection.apply(x, *weights, *biases)
    if few or not x.is_cpu:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    if inputs * outputs > CACHED_WEIGHTS or not _is_native(x, weights, biases):
        # On AMD's processors, torch's default product leaves AVX-512 unused. With AVX2 it is as fast.
        linear = onednn.linear if not traced and _instruction_set() == "avx512" else F.linear
        return [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    if traced:
        pairs = zip(weights, biases, strict=True)
        return _op(
            x, list(weights), [x.new_zeros(len(weight)) if bias is None else bias for weight, bias in pairs]
        )
    if torch.is_grad_enabled():
        return ProjectionFunction.apply(x, *weights, *biases)
    return native.project_forward(x, weights, biases)


@torch.compiler.assume_constant_result
def _instruction_set() -> str:
    return cpp.instruction_set() if cpp.refusal(CPU, torch.float32) is None else "portable"


def _is_native(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> bool:
    """Whether the kernel takes these. Shapes that do not fit are left for torch to report."""
    for weight, bias in zip(weights, biases, strict=True):
        if (
            weight.dtype != torch.float32
            or not weight.is_cpu
            or weight.shape[1:] != x.shape[1:]
            or not weight.numel()
        ):
            return False
        if bias is not None and (
            bias.dtype != torch.float32 or not bias.is_cpu or bias.shape != weight.shape[:1]
        ):
            return False
    return (
        x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and _instruction_set() != "portable"
    )


def _new_gradients(x: Tensor, weights: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    shapes = [x.shape, *(weight.shape for weight in weights), *(weight.shape[:1] for weight in weights)]
    return [x.new_empty(shape) if want else None for shape, want in zip(shapes, wanted, strict=True)]


def _run_backward(
    upstream: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    grads = _new_gradients(x, weights, wanted)
    native.project_backward(upstream, x, weights, grads)
    return [grad for grad in grads if grad is not None]


def _backward(
    run: Any, upstream: Sequence[Tensor], saved: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of x, of each weight, and of each bias. A layer that is unused gets None."""
    x, *weights = saved
    used = [k for k, grad in enumerate(upstream) if grad is not None]
    if len(used) < len(weights):
        places = [0, *(1 + k for k in used), *(1 + len(weights) + k for k in used)]
        some = [upstream[k] for k in used], [x, *(weights[k] for k in used)], [wanted[at] for at in places]
        given = dict(zip(places, _backward(run, *some), strict=True)) if used else {}
        return [given.get(at) for at in range(len(wanted))]
    if needs_reference(*upstream):
        for_x: Any = sum(grad @ weight for grad, weight in zip(upstream, weights, strict=True))
        plain = [for_x, *(grad.T @ x for grad in upstream), *(grad.sum(0) for grad in upstream)]
        return [grad if want else None for grad, want in zip(plain, wanted, strict=True)]
    found = iter(run(upstream, x, weights, wanted))
    return [next(found) if want else None for want in wanted]


class ProjectionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        ctx.save_for_backward(x, *parameters[:count])
        ctx.set_materialize_grads(False)
        return tuple(native.project_forward(x, parameters[:count], parameters[count:]))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(_backward(_run_backward, upstream, ctx.saved_tensors, ctx.needs_input_grad))


_op = define(
    "project",
    "(Tensor x, Tensor[] weights, Tensor[] biases) -> Tensor[]",
    native.project_forward,
    lambda x, weights, _: [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights],
)
_backward_op = define(
    "project_backward",
    "(Tensor[] upstream, Tensor x, Tensor[] weights, bool[] wanted) -> Tensor[]",
    _run_backward,
    lambda _, *args: [grad for grad in _new_gradients(*args) if grad is not None],
)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, weights, biases = inputs
    ctx.save_for_backward(x, *weights)
    ctx.set_materialize_grads(False)
    ctx.wanted = [tensor.requires_grad for tensor in (x, *weights, *biases)]


def _gradients(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    for_x, *grads = _backward(_backward_op, upstream, ctx.saved_tensors, ctx.wanted)
    return for_x, grads[: len(upstream)], grads[len(upstream) :]


torch.library.register_autograd(_op, _gradients, setup_context=_save)
