"""The Triton backend."""

import subprocess

import torch
import triton

from amgn_kernels.backends.triton.launch import INTERPRETED


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if INTERPRETED:
        return "Triton's interpreter multiplies bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda" or torch.version.hip:
        return "it needs tensors on an NVIDIA GPU, or TRITON_INTERPRET=1"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs compute capability 8.0 or later"
    try:
        triton.runtime.driver.active.get_current_target()  # Builds Triton's launcher, with a C compiler.
    except (RuntimeError, OSError, AssertionError, ImportError, subprocess.CalledProcessError) as error:
        return f"Triton cannot start: {error}"
    return None
