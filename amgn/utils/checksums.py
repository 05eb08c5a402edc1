"""Checksums, which tell a damaged file from a whole one. They do not tell who wrote it."""

import hashlib
from collections.abc import Iterable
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


def digest_files(paths: Iterable[Path]) -> str:
    """One name for the content of these files, in this order, as caches and journals keep it."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
