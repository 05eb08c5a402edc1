"""Several linear layers on one input, on the C++ backend. The structs mirror csrc/graph_abi.h."""

from collections.abc import Sequence
from ctypes import Structure, c_int64, c_void_p

from torch import Tensor

from amgn_kernels.backends.abi import Matrix, fields
from amgn_kernels.backends.cpp import CPU, call
from amgn_kernels.runtime.arguments import unit_stride

MAX_LAYERS = 4


class Linear(Structure):
    _fields_ = fields(
        ("outputs", c_int64),
        ("weight bias out", c_void_p),
        ("grad_out", Matrix),
        ("grad_weight grad_bias", c_void_p),
    )


class Projection(Structure):
    _fields_ = fields(
        ("x", Matrix), ("grad_x", c_void_p), ("rows inputs layers", c_int64), ("layer", Linear * MAX_LAYERS)
    )


def _pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def project_forward(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """`F.linear` of the (rows, inputs) `x` with each float32 weight and bias. No weight is empty."""
    x, weights = unit_stride(x), [weight.contiguous() for weight in weights]
    biases = [bias if bias is None else bias.contiguous() for bias in biases]
    rows, inputs = x.shape
    outs = [x.new_empty((rows, weight.shape[0])) for weight in weights]
    layers = [
        (out.shape[1], weight.data_ptr(), _pointer(bias), out.data_ptr())
        for weight, bias, out in zip(weights, biases, outs, strict=True)
    ]
    call(
        "amgn_project_forward",
        Projection((x.data_ptr(), x.stride(0)), None, rows, inputs, len(outs), tuple(layers)),
        CPU,
    )
    return outs


def project_backward(
    upstream: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> None:
    """Fill `grads`, which are for x, then for each weight, and then for each bias."""
    x, weights = unit_stride(x), [weight.contiguous() for weight in weights]
    upstream, count = [unit_stride(grad) for grad in upstream], len(weights)
    for_x, *pointers = map(_pointer, grads)
    layers = [
        (
            weight.shape[0],
            weight.data_ptr(),
            None,
            None,
            (grad.data_ptr(), grad.stride(0)),
            *pointers[k::count],
        )
        for k, (weight, grad) in enumerate(zip(weights, upstream, strict=True))
    ]
    call(
        "amgn_project_backward",
        Projection((x.data_ptr(), x.stride(0)), for_x, *x.shape, count, tuple(layers)),
        CPU,
    )
