"""Triton pieces that all ops share."""

import triton
import triton.language as tl


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    return 1 / tl.where(total == 0, 1.0, total)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def kept(
    seed: tl.tensor,
    plane: tl.tensor,
    r: tl.tensor,
    receiver: tl.tensor,
    sender: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    """Matches reference.dropout_mask bit for bit."""
    stream = _mix(_mix(plane.to(tl.uint32)) + tl.load(seed).to(tl.uint32))
    link = (((receiver << 16) + sender) * 8 + r).to(tl.uint32)
    return (_mix(_mix(link) ^ stream) >> 8).to(tl.int32) >= threshold
