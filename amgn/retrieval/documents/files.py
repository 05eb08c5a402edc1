"""Finding the documents among files and folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from amgn.errors import UserError
from amgn.retrieval.documents import limits
from amgn.retrieval.documents.formats import FORMATS, STREAMED, UNREAD, format_of

INDEX_MARKER = "amgn-index.json"  # The file that tells a saved index from a folder of documents.

Source = str | os.PathLike[str]

_HOUSEKEEPING = re.compile(r"\.(?:git\w*|hg|svn|DS_Store|_.*)")
_MOST_NAMED = 10
_USAGE = (
    "documents are the paths of files and folders. To answer from text that you hold, "
    "call pipeline(question, [(title, sentences), ...]) or Collection.from_texts"
)


@dataclass
class Found:
    documents: list[Path] = field(default_factory=list)
    named: set[Path] = field(default_factory=set)  # Those that the user named, which must be read or refused.
    unlisted: list[Path] = field(default_factory=list)  # Folders whose content is not known.
    left_out: dict[str, str] = field(default_factory=dict)  # Why, by each file's or folder's name.

    def leave_out(self, path: Path, cause: str) -> None:
        if path in self.named:
            raise UserError(f"{display_name(path)}: {cause}")
        self.left_out[display_name(path)] = cause


def display_name(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def describe_left_out(left_out: Mapping[str, str]) -> str:
    return f"left out: {describe_by_cause(left_out)}"


def describe_by_cause(causes: Mapping[str, str]) -> str:
    """One line that names the files, up to ten for each cause."""
    by_cause = defaultdict(list)
    for name, cause in causes.items():
        by_cause[cause].append(name)
    clauses = (
        ", ".join(names[:_MOST_NAMED])
        + (f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else "")
        + f" ({cause})"
        for cause, names in by_cause.items()
    )
    return "; ".join(clauses)


def is_index(path: Path) -> bool:
    return os.path.isfile(path / INDEX_MARKER)


def existing_paths(sources: Source | Iterable[Source]) -> Iterator[Path]:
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
            found.unlisted.append(folder)
            continue
        for path in paths:
            if path.name.startswith("."):
                if not _HOUSEKEEPING.fullmatch(path.name):
                    found.leave_out(path, "hidden")
            elif os.path.islink(path):  # It may lead to what is hidden, or out of the folder.
                found.leave_out(path, "a link")
            elif os.path.isdir(path):
                folders += [] if is_index(path) else [path]
            elif format_of(path) not in FORMATS:
                found.leave_out(
                    path, f"{path.suffix.lower() or 'a name with no suffix'} is not read in folders"
                )
            else:
                yield path
        waiting += reversed(folders)


def find_files(paths: Iterable[Path], *, stream: bool) -> Found:
    """Each document once, under the first name that leads to it. With `stream`, JSON may be of any size."""
    found, seen = Found(), set()
    for source in paths:
        if is_index(source):
            raise UserError(f"{display_name(source)} is an index, which cannot be among documents")
        if source.is_dir():
            files = list(_walk(source, found))
        else:
            files = [source]
            found.named.add(source)
        for path in files:
            if not os.path.isfile(path):
                found.leave_out(path, "not a regular file")
            elif format_of(path) in UNREAD:
                found.leave_out(path, "not a text format. Convert it first.")
            elif path.stat().st_size > limits.MAX_FILE_BYTES and not (stream and format_of(path) in STREAMED):
                found.leave_out(path, f"over the limit of {limits.MAX_FILE_BYTES // 10**6} MB")
            elif (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                found.documents.append(path)
    # A file that its folder left out may have been named as well.
    for path in found.documents:
        found.left_out.pop(display_name(path), None)
    return found
