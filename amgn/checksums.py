"""Checksums, which tell a damaged file from a whole one. They do not tell who wrote it."""

import hashlib
from pathlib import Path

import xxhash


def checksum_bytes(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def checksum_file(path: Path) -> str:
    """Of a JSON file, it ignores the carriage returns that Git adds on Windows."""
    if path.suffix == ".json":
        return checksum_bytes(path.read_bytes().replace(b"\r\n", b"\n"))
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
