"""Starting a kernel with as little host work as possible, and never waiting for the device."""

from typing import Any

import torch
import triton

from amgn_kernels.backends.triton.tiles import Tile
from amgn_kernels.runtime.workspace import Part

INTERPRETED: bool = triton.knobs.runtime.interpret

_compiled: dict[tuple[Any, ...], Any] = {}


def precision(dtype: torch.dtype) -> str:
    """Triton would use TF32 for float32 unasked. Unless torch allows that, three passes keep all the bits."""
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if exact else "tf32"


def columns_for(nodes: int) -> int:
    return max(16, 1 << (nodes - 1).bit_length())


def compile_options(tile: Tile) -> dict[str, Any]:
    # Triton stops fusing multiply-adds by default in 3.10.
    return {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}


def launch(kernel: Any, grid: tuple[int, ...], tile: Tile, *args: Any, **constants: Any) -> Any:
    """Triton's own launch. Returns the binary, or None from the interpreter."""
    with torch.cuda.device_of(args[0]):
        return kernel[grid](*args, **constants, **compile_options(tile))


def _as_tensors(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_as_tensors, argument))
    return argument.tensor() if isinstance(argument, Part) else argument


def launch_aligned(
    kernel: Any, programs: int, tile: Tile, args: tuple[Any, ...], constants: tuple[Any, ...]
) -> None:
    """For kernels whose tensors are all `aligned` and whose integers are not specialised.

    The key below then decides the binary, which skips Triton's own look at every argument. A `Part` may stand
    for a tensor, and None for one that the call lacks.
    """
    device = args[0].get_device()
    key = (kernel.fn, device, tile, constants, *[getattr(arg, "dtype", None) for arg in args])
    binary = _compiled.get(key)
    if binary is not None and (device < 0 or device == torch.cuda.current_device()):
        binary[programs, 1, 1](*args, *constants)
    else:
        _compiled[key] = launch(kernel, (programs,), tile, *_as_tensors(args), *constants)
