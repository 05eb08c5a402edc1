"""Bringing an index up to date with files and folders, reading only those that have changed."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from amgn.errors import UserError
from amgn.retrieval.documents.blocks import Block
from amgn.retrieval.documents.files import (
    Found,
    Source,
    describe_left_out,
    display_name,
    find_files,
    is_index,
)
from amgn.retrieval.documents.formats import CONVERTED, FORMATS, STREAMED, format_of, read_blocks
from amgn.retrieval.documents.limits import Allowance, OverLimitError
from amgn.retrieval.index import Index, Writer
from amgn.retrieval.manifest import FORMAT_VERSION, IndexedFile, Manifest, stamp
from amgn.retrieval.passages import Passage, split_passages
from amgn.retrieval.titles import file_name, telling_names
from amgn.utils.checksums import checksum_file

_CHECKED_BYTES = 200_000_000  # Of files with a new date, as after copying, that opening an index reads.
_SCAN = "a scan, which needs OCR"

Advance = Callable[[int], object]


class Update(NamedTuple):
    manifest: Manifest
    read: int  # Counts of files.
    kept: int
    removed: int
    removed_passages: int  # Of those files, and of texts that had none.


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
    if not known or known.cause or known.places != list(places) or known.version != FORMAT_VERSION:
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
    file = IndexedFile(
        str(path), source, stamp(path), _checksum(path), list(places), 0, version=FORMAT_VERSION
    )

    def with_text() -> Iterator[Block]:
        for block in read_blocks(path, allowance):
            if block.parts:
                yield block
            elif block.page:
                file.scans.append(block.page)

    passages = split_passages(with_text(), places, file_name(path), allowance)
    try:
        return replace(file, passages=add_passages(writer, passages, source, advance))
    except UserError as error:
        writer.remove(source)
        return replace(file, cause=str(error))


def _whole(path: Source) -> Path:
    return Path(os.path.abspath(path))


def _is_gone(path: Source) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _unnamed(previous: Manifest, paths: Sequence[Path], found: Found) -> Callable[[str], bool]:
    """A test of whether an earlier run's path is none of this run's business."""
    named, documents = set(map(_whole, paths)), set(map(_whole, found.documents))
    real = set(map(os.path.realpath, found.documents))
    # What was named on its own, such as a hidden file, stays though its folder would leave it out.
    apart = set(map(_whole, previous.sources)) - named | set(map(_whole, found.unlisted))

    def test(name: str) -> bool:
        path = _whole(name)
        if path in documents or os.path.realpath(path) in real:
            return False
        around = [path, *path.parents]
        depth = next((at for at, folder in enumerate(around) if folder in named), None)
        return depth is None or (not _is_gone(path) and not apart.isdisjoint(around[: depth + 1]))

    return test


def _retitled(
    index: Index, writer: Writer, file: IndexedFile, places: tuple[str, ...], source: int
) -> IndexedFile:
    """A file that is not read again, with the names that now tell it from the others."""
    if all(passage.stands_alone for _, passage in index.in_order(file.source)):
        return replace(file, places=list(places))
    passages = (p if p.stands_alone else replace(p, places=places) for _, p in index.in_order(file.source))
    add_passages(writer, passages, source)
    return replace(file, places=list(places), source=source)


def index_files(
    index: Index,
    writer: Writer,
    paths: Sequence[Path],
    found: Found,
    previous: Manifest,
    allowance: Allowance,
    advance: Advance | None = None,
    *,
    prune: bool = False,
) -> Update:
    """Bring an index up to date with these documents. The caller commits.

    Args:
        index: What is committed.
        writer: Its writer.
        paths: The files and folders that the user named.
        found: The documents among them. One that cannot be read is added to those left out.
        previous: What the index holds now.
        allowance: The limits.
        advance: Is told of each passage that is added.
        prune: Whether everything else goes. Otherwise only the files go that have left a named folder.
    """
    stays = (lambda _: False) if prune else _unnamed(previous, paths, found)
    others = [file for file in previous.files if stays(file.path)]
    known = {_whole(file.path): file for file in previous.files}
    everything = [*found.documents, *(Path(file.path) for file in others)]
    places = dict(zip(everything, telling_names(everything), strict=True))
    good = {path: _still_good(path, places[path], known.get(_whole(path))) for path in found.documents}
    kept = list(filter(None, good.values()))
    texts = len(index) - sum(file.passages for file in previous.files)  # Saved from Python, with no file.
    sources = count(max([index.last_source(), *(file.source for file in previous.files)]) + 1)
    unchanged = {file.source for file in (*kept, *others)}
    if prune:
        writer.keep_only(unchanged)
    files = []
    try:
        # Most that is too large is refused by this, before anything is read.
        replace(allowance).take_bytes(sum(stamp(p)[0] for p in good if format_of(p) not in CONVERTED))
        allowance.take_passages(texts * (not prune) + sum(file.passages for file in (*kept, *others)))
        for other in others:
            own = places[Path(other.path)]
            files.append(
                other if other.places == list(own) else _retitled(index, writer, other, own, next(sources))
            )
        for path, file in good.items():
            files.append(file or _add_file(writer, path, places[path], next(sources), allowance, advance))
            if cause := files[-1].cause:
                found.leave_out(path, cause)
            found.left_out |= {f"{display_name(path)}, page {page}": _SCAN for page in files[-1].scans}
    except OverLimitError as error:
        raise UserError(str(error)) from None
    outdated = {file.source for file in previous.files} - {file.source for file in files}
    writer.remove(*outdated)
    readable = {_whole(file.path) for file in files if not file.cause}
    removed = [file for file in previous.files if not file.cause and _whole(file.path) not in readable]
    if paths and not removed and not any(file.passages for file in files[len(others) :]):
        hint = (
            describe_left_out(found.left_out)
            if found.left_out
            else f"in folders, amgn reads {', '.join(FORMATS)}"
        )
        raise UserError(f"the documents hold no text; {hint}")
    earlier = [source for source in previous.sources if not prune and (stays(source) or not _is_gone(source))]
    named = {_whole(source): source for source in (*earlier, *map(str, paths))}
    left_out = {
        name: cause for name, cause in previous.left_out.items() if stays(name.partition(", page ")[0])
    }
    manifest = Manifest(list(named.values()), files, left_out | found.left_out)
    read = sum(not file.cause for file in files[len(others) :]) - len(kept)
    if not read and not removed and not (prune and texts):
        manifest = replace(manifest, edition=previous.edition)
    return Update(
        manifest,
        read,
        len(kept) + len(others),
        len(removed),
        sum(f.passages for f in removed) + texts * prune,
    )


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
        elif file.version != FORMAT_VERSION and format_of(path) not in STREAMED:
            found[display_name(path)] = "read by an earlier amgn"
        elif (stamped := stamp(path)) != file.stamp:
            room -= file.stamp[0]
            if not (_is_same(path, file) if room >= 0 else stamped[:2] == file.stamp[:2]):
                found[display_name(path)] = "changed"
    return found | dict.fromkeys(map(display_name, now.values()), "new")
