"""Keeping freed memory between batches on a CPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory(*, shapes_recur: bool = False) -> None:
    """glibc returns each batch's activations to the system, and the next batch faults them in again."""
    # oneDNN keeps code for 1,024 shapes, 250 MB of it, though few recur unless batches are padded to few.
    if not shapes_recur:
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
