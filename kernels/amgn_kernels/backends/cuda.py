"""The CUDA fallback, for GPUs where Triton is missing or cannot run."""

import ctypes
from functools import cache

import torch

from amgn_kernels.backends import abi


@cache
def _library() -> ctypes.CDLL:
    library = abi.open_library("cuda")
    library.amgn_error_text.restype = ctypes.c_char_p
    return library


def _text(error: int) -> str:
    return _library().amgn_error_text(error).decode()


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        library = _library()
    except OSError as error:
        return f"its library is missing; reinstall with nvcc on PATH ({error})"
    if device.type != "cuda":
        return "it is built, but needs tensors on an NVIDIA GPU"
    with torch.cuda.device(device):
        status = library.amgn_probe()
    return f"the driver cannot load it: {_text(status)}" if status else None


def call(function: str, arguments: ctypes.Structure, device: torch.device) -> None:
    with torch.cuda.device(device):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if status := getattr(_library(), function)(ctypes.byref(arguments), stream):
            raise RuntimeError(f"{function} failed to launch: {_text(status)}")
