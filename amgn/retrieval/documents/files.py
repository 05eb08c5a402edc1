"""Finding the documents among files and folders, and reading each by its format."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from amgn.errors import UserError
from amgn.retrieval.documents.blocks import Block
from amgn.retrieval.documents.html import html_blocks
from amgn.retrieval.documents.markdown import markdown_blocks
from amgn.retrieval.documents.records import csv_blocks, json_blocks
from amgn.retrieval.documents.text import text_blocks
from amgn.utils.charset import encoding_of

MAX_BYTES = 100_000_000

Source = str | os.PathLike[str]
Format = Callable[[str], Iterator[Block]]

FORMATS: dict[str, Format] = {
    **dict.fromkeys([".txt", ".text"], text_blocks),
    **dict.fromkeys([".md", ".markdown", ".mdx"], markdown_blocks),
    **dict.fromkeys([".html", ".htm"], html_blocks),
    ".csv": csv_blocks,
    ".tsv": partial(csv_blocks, delimiters="\t"),
    **dict.fromkeys([".jsonl", ".ndjson"], json_blocks),
}
# In a folder, JSON is more often settings than records, so it is read only where it is named.
_NAMED_FORMATS = FORMATS | {".json": json_blocks}
_FORMATTED = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".xls", ".xlsx", ".ods", ".ppt", ".pptx")
_HOUSEKEEPING = re.compile(r"\.(?:git\w*|hg|svn|DS_Store|_.*)")
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")  # As saved from a terminal.
_MOST_NAMED = 10
_USAGE = (
    "documents are the paths of files and folders. To answer from text that you hold, "
    "call pipeline(question, [(title, sentences), ...])"
)


@dataclass
class Found:
    documents: list[Path] = field(default_factory=list)
    named: set[Path] = field(default_factory=set)  # Those that the user named, which must be read or refused.
    left_out: dict[str, str] = field(default_factory=dict)  # Why, by each file's or folder's name.

    def leave_out(self, path: Path, cause: str) -> None:
        if path in self.named:
            raise UserError(f"{display_name(path)}: {cause}")
        self.left_out[display_name(path)] = cause


def display_name(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def describe_left_out(left_out: Mapping[str, str]) -> str:
    """One line that names the files, up to ten for each cause."""
    by_cause = defaultdict(list)
    for name, cause in left_out.items():
        by_cause[cause].append(name)
    clauses = (
        ", ".join(names[:_MOST_NAMED])
        + (f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else "")
        + f" ({cause})"
        for cause, names in by_cause.items()
    )
    return "left out: " + "; ".join(clauses)


def _paths(sources: Source | Iterable[Source]) -> Iterator[Path]:
    for source in (
        sources if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    ):
        if not isinstance(source, str | os.PathLike):
            raise UserError(f"got {source!r:.80}, but {_USAGE}")
        # Unlike Path.exists, this is false for text that is too long to be a name.
        if not os.path.exists(source):
            if isinstance(source, str) and (len(source) > 255 or len(source.split()) != 1):
                raise UserError(f"{source!r:.80}: no such file or folder. The {_USAGE}")
            raise UserError(f"{source!s:.255}: no such file or folder")
        yield Path(source)


def _walk(folder: Path, found: Found) -> Iterator[Path]:
    """The files of a format that is read, in order, with a folder's own before those of its folders."""
    waiting = [folder]
    while waiting:
        folder, folders = waiting.pop(), []
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            found.leave_out(folder, str(error.strerror))
            continue
        for path in paths:
            if path.name.startswith("."):
                if not _HOUSEKEEPING.fullmatch(path.name):
                    found.leave_out(path, "hidden")
            elif os.path.isdir(path) and os.path.islink(path):
                found.leave_out(path, "a link to a folder")
            elif os.path.isdir(path):
                folders.append(path)
            elif path.suffix.lower() not in FORMATS:
                found.leave_out(
                    path, f"{path.suffix.lower() or 'a name with no suffix'} is not read in folders"
                )
            else:
                yield path
        waiting += reversed(folders)


def find_files(sources: Source | Iterable[Source]) -> Found:
    """Each document once, under the first name that leads to it."""
    paths = list(_paths(sources))
    found, seen, total = Found(), set(), 0
    over = f"over the limit of {MAX_BYTES // 10**6} MB"
    for source in paths:
        if source.is_dir():
            files = list(_walk(source, found))
        else:
            files = [source]
            found.named.add(source)
        for path in files:
            if not os.path.isfile(path):
                found.leave_out(path, "not a regular file")
            elif path.suffix.lower() in _FORMATTED:
                found.leave_out(path, "not a text format. Convert it first.")
            elif (size := path.stat().st_size) > MAX_BYTES:
                found.leave_out(path, over)
            elif (real := path.resolve()) not in seen:
                seen.add(real)
                found.documents.append(path)
                if (total := total + size) > MAX_BYTES:
                    raise UserError(f"the documents are {over}")
    # A file that its folder left out may have been named as well.
    for path in found.documents:
        found.left_out.pop(display_name(path), None)
    return found


def _read_text(path: Path) -> str:
    try:
        data = _COLOUR.sub(b"", path.read_bytes())
    except OSError as error:
        raise UserError(str(error.strerror)) from None
    if (encoding := encoding_of(data)) is None:
        raise UserError("not a text file")
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise UserError("its encoding is damaged or unknown. Save it as UTF-8.") from None
    if "\0" in text:
        raise UserError("not a text file")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def read_blocks(path: Path) -> Iterator[Block]:
    """By its suffix, and otherwise as plain text. The message of a `UserError` is the cause alone."""
    return _NAMED_FORMATS.get(path.suffix.lower(), text_blocks)(_read_text(path))
