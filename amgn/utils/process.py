"""Settings of the whole process: starting and ending quickly, and keeping freed memory between batches."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # At Python's default, a third of start-up goes to collecting.


@contextmanager
def quick_process() -> Iterator[None]:
    """For a program's whole life: collect garbage seldom, and after a success do not free each object."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    succeeded = False

    @atexit.register  # Before any other, so that it runs last.
    def leave() -> None:
        if succeeded:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    try:
        yield
    except SystemExit as end:
        succeeded = not end.code
        raise


@contextmanager
def lasting_imports() -> Iterator[None]:
    """For a command's imports. They make a million objects that never die, so no collection scans them."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Or Triton would report its objects as leaks.
        gc.enable()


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


def release_freed_memory() -> None:
    """Give back what `keep_freed_memory` holds. Lasting objects split it up, so less and less is reused."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
