"""Reading files that are packed with gzip, bzip2 or xz."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from typing import IO, Any

SUFFIXES = (".gz", ".bz2", ".xz")
DAMAGE = (
    OSError,
    zlib.error,
    lzma.LZMAError,
)  # What reading a damaged one raises. A cut-off one gives EOFError.

_UNPACKERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def open_unpacked(file: Any) -> IO[bytes]:
    """The content of a buffered binary file. Its first bytes tell whether it is packed, never its name."""
    magic = file.peek(8)
    return next((unpack(file) for start, unpack in _UNPACKERS.items() if magic.startswith(start)), file)
