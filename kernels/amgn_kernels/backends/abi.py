"""Opening the C++ and CUDA libraries, and mirroring their structs."""

import ctypes
from ctypes import Structure, c_int64, c_void_p
from pathlib import Path
from typing import Any

LIBRARIES = Path(__file__).parent


def fields(*groups: tuple[str, Any]) -> list[tuple[str, Any]]:
    return [(name, kind) for names, kind in groups for name in names.split()]


def open_library(name: str) -> ctypes.CDLL:
    """Raises OSError if it was not built, or cannot be loaded."""
    return ctypes.CDLL(str(LIBRARIES / f"libamgn_{name}.so"))


class Matrix(Structure):
    _fields_ = fields(("data", c_void_p), ("stride", c_int64))
