"""Reading a file by its format."""

import io
import json
import re
import tarfile
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from amgn.errors import UserError
from amgn.retrieval.documents import limits
from amgn.retrieval.documents.blocks import Block
from amgn.retrieval.documents.html import html_blocks
from amgn.retrieval.documents.limits import Allowance
from amgn.retrieval.documents.markdown import markdown_blocks, mdx_blocks
from amgn.retrieval.documents.records import csv_blocks, json_blocks
from amgn.retrieval.documents.text import text_blocks
from amgn.utils import compressed
from amgn.utils.charset import encoding_of

TEXTS: dict[str, Callable[[str], Iterator[Block]]] = {
    **dict.fromkeys([".txt", ".text"], text_blocks),
    **dict.fromkeys([".md", ".markdown"], markdown_blocks),
    ".mdx": mdx_blocks,
    **dict.fromkeys([".html", ".htm"], html_blocks),
    ".csv": csv_blocks,
    ".tsv": partial(csv_blocks, delimiters="\t"),
}
CONVERTED = (".pdf", ".docx")
# In a folder, JSON is more often settings than records, so it is read only if named, as archives are.
STREAMED = (".jsonl", ".ndjson", ".json", ".tar")
FORMATS = (*TEXTS, ".jsonl", ".ndjson", *CONVERTED)
UNREAD = (".doc", ".odt", ".rtf", ".epub", ".xls", ".xlsx", ".ods", ".ppt", ".pptx")

_DUMP_SHARD = re.compile(r"wiki_\d+")  # HotpotQA's Wikipedia is JSON Lines in files such as AA/wiki_00.bz2.
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")  # As saved from a terminal.
_UNKNOWN_ENCODING = "its encoding is damaged or unknown. Save it as UTF-8."


def format_of(path: PurePath) -> str:
    """Its suffix in lower case; or, of a packed file of a streamed format, that of what it holds."""
    suffix = path.suffix.lower()
    inner = path.with_suffix("") if suffix in compressed.SUFFIXES else path
    if _DUMP_SHARD.fullmatch(inner.name):
        return ".jsonl"
    return inner.suffix.lower() if inner.suffix.lower() in STREAMED else suffix


def _encoding(data: bytes) -> str:
    if (encoding := encoding_of(data)) is None:
        raise UserError("not a text file")
    return encoding


def _read_text(path: Path) -> str:
    data = _COLOUR.sub(b"", path.read_bytes())
    if "\0" in (text := data.decode(_encoding(data))):
        raise UserError("not a text file")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


class _Metered(io.RawIOBase):
    """Unpacked bytes, which count against the limit as they are read."""

    def __init__(self, file: IO[bytes], allowance: Allowance) -> None:
        self._file, self._allowance = file, allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        self._allowance.take_bytes(len(data))
        buffer[: len(data)] = data
        return len(data)


def _json_blocks(file: Any, allowance: Allowance, encoding: str | None = None) -> Iterator[Block]:
    buffered = io.BufferedReader(_Metered(compressed.open_unpacked(file), allowance), 2**16)
    text = io.TextIOWrapper(buffered, encoding or json.detect_encoding(buffered.peek(4)))
    return json_blocks(text, limits.MAX_FILE_BYTES)


def _archive_blocks(file: Any, allowance: Allowance) -> Iterator[Block]:
    """Nothing is unpacked onto the disk."""
    with tarfile.open(fileobj=compressed.open_unpacked(file), mode="r|") as archive:
        for member in archive:
            path = PurePath(member.name.encode(errors="replace").decode())
            if not member.isfile() or path.name.startswith("."):
                allowance.take_bytes(tarfile.BLOCKSIZE + member.size)
                continue
            if format_of(path) not in (".jsonl", ".ndjson"):
                raise UserError(
                    f"only archives of JSON Lines are read, and it holds {path!s:.100}. Unpack it first."
                )
            try:
                for block in _json_blocks(archive.extractfile(member), allowance):
                    yield replace(block, member=str(path))
            except UserError as error:
                raise UserError(f"{path!s:.100}: {error}") from None


def _streamed_blocks(path: Path, allowance: Allowance) -> Iterator[Block]:
    with path.open("rb") as file:
        if format_of(path) == ".tar":
            yield from _archive_blocks(file, allowance)
        elif compressed.open_unpacked(file) is file and path.stat().st_size <= limits.MAX_FILE_BYTES:
            # A code page can be told only from all of the file. A packed or larger one must be Unicode.
            yield from _json_blocks(file, allowance, _encoding(path.read_bytes()))
        else:
            yield from _json_blocks(file, allowance)


def _converter(kind: str) -> Callable[[bytes, Allowance], Iterator[Block]]:
    try:
        if kind == ".pdf":
            from amgn.retrieval.documents.pdf import pdf_blocks

            return pdf_blocks
        from amgn.retrieval.documents.word import word_blocks
    except ModuleNotFoundError:
        raise UserError(
            'PDF and Word need amgn\'s extra "documents". Run: pip install pypdfium2 mammoth'
        ) from None
    return word_blocks


def read_blocks(path: Path, allowance: Allowance) -> Iterator[Block]:
    """By its suffix, and otherwise as plain text. The message of a `UserError` is the cause alone."""
    kind = format_of(path)
    try:
        if kind in STREAMED:
            yield from _streamed_blocks(path, allowance)
        elif kind in compressed.SUFFIXES:
            raise UserError(f"only JSON Lines may be packed, under a name such as corpus.jsonl{kind}")
        elif kind in CONVERTED:
            yield from _converter(kind)(path.read_bytes(), allowance)
        else:
            allowance.take_bytes(path.stat().st_size)
            yield from TEXTS.get(kind, text_blocks)(_read_text(path))
    except UnicodeError:
        raise UserError(_UNKNOWN_ENCODING) from None
    except EOFError:
        raise UserError("it is cut off, as by a truncated download. Fetch it again.") from None
    except (*compressed.DAMAGE, tarfile.TarError) as error:
        raise UserError(getattr(error, "strerror", None) or f"it is damaged: {error}") from None
