"""Bringing an index up to date with files and folders, reading only those that have changed."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from amgn.errors import UserError
from amgn.retrieval.documents.files import Found, describe_left_out, display_name, find_files, is_index
from amgn.retrieval.documents.formats import CONVERTED, FORMATS, format_of, read_blocks
from amgn.retrieval.documents.limits import Allowance, OverLimitError
from amgn.retrieval.index import Writer
from amgn.retrieval.manifest import IndexedFile, Manifest, stamp
from amgn.retrieval.passages import Passage, split_passages
from amgn.retrieval.titles import file_name, telling_names
from amgn.utils.checksums import checksum_file

_CHECKED_BYTES = 200_000_000  # Of files with a new date, as after copying, that opening an index reads.

Advance = Callable[[int], object]


class Update(NamedTuple):
    manifest: Manifest
    read: int  # Counts of files.
    kept: int
    removed: int


def add_passages(
    writer: Writer, passages: Iterable[Passage], source: int, advance: Advance | None = None
) -> int:
    """Returns how many there were."""
    added = 0
    for added, passage in enumerate(passages, 1):
        writer.add(passage, source, added)
        if advance:
            advance(1)
    return added


def _checksum(path: Path) -> str:
    try:
        return checksum_file(path)
    except OSError:
        return ""  # Reading it will name the cause.


def _is_same(path: Path, known: IndexedFile) -> bool:
    now = stamp(path)
    return now == known.stamp or (now[0] == known.stamp[0] and _checksum(path) == known.checksum)


def _still_good(path: Path, places: Sequence[str], known: IndexedFile | None) -> IndexedFile | None:
    """Its entry, if its passages would be the same. One that could not be read is always tried again."""
    if not known or known.cause or known.places != list(places):
        return None
    now = stamp(path)
    return replace(known, path=str(path), stamp=now) if _is_same(path, known) else None


def _add_file(
    writer: Writer,
    path: Path,
    places: tuple[str, ...],
    source: int,
    allowance: Allowance,
    advance: Advance | None,
) -> IndexedFile:
    # Stamped first, so that a change during the reading shows later.
    file = IndexedFile(str(path), source, stamp(path), _checksum(path), list(places), 0)
    passages = split_passages(read_blocks(path, allowance), places, file_name(path), allowance)
    try:
        return replace(file, passages=add_passages(writer, passages, source, advance))
    except UserError as error:
        writer.remove(source)
        return replace(file, cause=str(error))


def index_files(
    writer: Writer,
    paths: Sequence[Path],
    found: Found,
    previous: Manifest,
    allowance: Allowance,
    advance: Advance | None = None,
) -> Update:
    """Make an index hold the passages of these documents, and no others. The caller commits.

    Args:
        writer: The index's.
        paths: The files and folders that the user named.
        found: The documents among them. One that cannot be read is added to those left out.
        previous: What the index holds now.
        allowance: The limits.
        advance: Is told of each passage that is added.
    """
    known = {os.path.abspath(file.path): file for file in previous.files}
    places = dict(zip(found.documents, telling_names(found.documents), strict=True))
    good = {path: _still_good(path, places[path], known.pop(os.path.abspath(path), None)) for path in places}
    kept = list(filter(None, good.values()))
    writer.keep_only(file.source for file in kept)
    sources, files = count(max((file.source for file in kept), default=0) + 1), []
    try:
        # Most that is too large is refused by this, before anything is read.
        replace(allowance).take_bytes(sum(stamp(p)[0] for p in places if format_of(p) not in CONVERTED))
        allowance.take_passages(sum(file.passages for file in kept))
        for path, file in good.items():
            files.append(file or _add_file(writer, path, places[path], next(sources), allowance, advance))
            if cause := files[-1].cause:
                found.leave_out(path, cause)
    except OverLimitError as error:
        raise UserError(str(error)) from None
    if not any(file.passages for file in files):
        hint = (
            describe_left_out(found.left_out)
            if found.left_out
            else f"in folders, amgn reads {', '.join(FORMATS)}"
        )
        raise UserError(f"the documents hold no text; {hint}")
    manifest = Manifest(list(map(str, paths)), files, found.left_out)
    read = sum(not file.cause for file in files) - len(kept)
    if kept and not read and len(kept) == sum(not file.cause for file in previous.files):
        manifest = replace(manifest, edition=previous.edition)
    return Update(manifest, read, len(kept), len(known))


def changes(manifest: Manifest) -> dict[str, str]:
    """Whether each file that differs from its entry is "changed", "new" or "gone", by its name."""
    paths = [path for path in map(Path, manifest.sources) if os.path.exists(path) and not is_index(path)]
    try:
        now = {os.path.abspath(path): path for path in find_files(paths, stream=True).documents}
    except UserError:  # A file that was named is no longer one that can be read.
        return dict.fromkeys(map(display_name, paths), "changed")
    found, room = {}, _CHECKED_BYTES
    for file in manifest.files:
        if (path := now.pop(os.path.abspath(file.path), None)) is None:
            found[display_name(Path(file.path))] = "gone"
        elif stamp(path) != file.stamp and ((room := room - file.stamp[0]) < 0 or not _is_same(path, file)):
            found[display_name(path)] = "changed"
    return found | dict.fromkeys(map(display_name, now.values()), "new")
