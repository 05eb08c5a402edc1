"""A saved index's folder: a file with the format's version, and tantivy's files beside it.

tantivy never changes a file that it has committed, and a commit is one rename. The manifest is among what it
commits, so a writer that dies at any moment leaves the previous index whole.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from amgn.data.fields import is_unicode
from amgn.errors import UserError
from amgn.retrieval import segments
from amgn.retrieval.access import bar
from amgn.retrieval.documents.files import INDEX_MARKER, display_name, is_index
from amgn.retrieval.index import Index, copy_passages
from amgn.retrieval.manifest import FORMAT_VERSION, Manifest
from amgn.utils.atomic import partials_of, write_text
from amgn.utils.json_text import load_object

_LOCK = ".amgn-index.lock"
_LOCK_SECONDS = 2  # Time for a killed command to let go.


def _check_version(folder: Path) -> None:
    version = load_object(folder / INDEX_MARKER).get("format_version")
    if version not in (1, FORMAT_VERSION):
        raise UserError(
            f"{display_name(folder)} is an index of format {version!r:.20}, and this amgn reads up to "
            f"{FORMAT_VERSION}. Upgrade amgn, or index into another folder."
        )


def _open(folder: Path) -> Index:
    name = f"the index {display_name(folder)}"
    if not is_unicode(str(folder)):
        raise UserError(f"{name} needs a folder whose name is valid Unicode")
    if os.access(folder, os.W_OK):
        return Index.in_folder(folder, name)
    # Even to read, tantivy makes a lock file beside its own, and it then holds them open.
    with tempfile.TemporaryDirectory() as links:
        for path in folder.glob("[!.]*"):
            Path(links, path.name).symlink_to(path.absolute())
        return Index.in_folder(Path(links), name)


def open_index(folder: Path) -> tuple[Index, Manifest]:
    """A finished index, and what it was made from."""
    if not is_index(folder):
        raise UserError(f"{display_name(folder)} is not an index. `amgn index` makes one.")
    _check_version(folder)
    if not (folder / segments.COMMIT).exists() or (saved := (index := _open(folder)).manifest()) is None:
        raise UserError(f"the index {display_name(folder)} is not finished. Run `amgn index` again.")
    return index, Manifest.from_json(saved, folder)


def _own_files(folder: Path) -> list[Path]:
    """The marker is last, so that what a kill leaves of a removal is still known to be ours."""
    return [*segments.own_files(folder), *filter(Path.exists, (folder / _LOCK, folder / INDEX_MARKER))]


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Refuse all but an index or an empty folder: swapped arguments must not cost the user their data."""
    if is_index(folder):
        _check_version(folder)
    elif folder.exists():
        ours = {folder / _LOCK, *partials_of(folder / INDEX_MARKER)}
        if not folder.is_dir() or not ours.issuperset(folder.iterdir()):
            raise UserError(f"{display_name(folder)} exists and is not an index. Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK, timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise UserError(f"another command is writing {display_name(folder)}. Wait for it.") from None


@contextmanager
def write_index(folder: Path, barred: Callable[[int], int]) -> Iterator[tuple[Index, Manifest]]:
    """Yield an index to write, and what it holds now. If a new one fails, none of it is left.

    Args:
        barred: From the folder's group, the mode bits that the index must not have.
    """
    existed = folder.exists()
    with _claimed(folder):
        is_new, bits = not is_index(folder), barred(folder.stat().st_gid)
        try:
            bar(folder, bits)  # First, since tantivy makes its files as open as any.
            if is_new:
                _mark(folder)
            index = _open(folder)
            index.verify(folder)
            yield index, _up_to_date(index, folder)
            index.purge(folder)
        except BaseException:
            if is_new:
                for path in _own_files(folder):
                    path.unlink()
                if not existed and not any(folder.iterdir()):
                    folder.rmdir()
            raise
        bar(folder / INDEX_MARKER, bits)
        for path in segments.own_files(folder):  # tantivy lets only their owner read its lists.
            if path.stat().st_mode != (folder / INDEX_MARKER).stat().st_mode and path.suffix != ".lock":
                shutil.copymode(folder / INDEX_MARKER, path)


def _up_to_date(index: Index, folder: Path) -> Manifest:
    """The manifest, once an index is of today's format and holds nothing that it does not account for."""
    saved = index.manifest()
    manifest = Manifest() if saved is None else Manifest.from_json(saved, folder)
    if saved is None or manifest.version != FORMAT_VERSION:
        _mark(folder)
        manifest = replace(manifest, version=FORMAT_VERSION)
        with index.writing() as writer:
            if saved is None:
                writer.keep_only([])
            else:
                copy_passages(index, writer)
                writer.describe(manifest.to_json(folder))
            writer.commit()
    return manifest


def _mark(folder: Path) -> None:
    write_text(folder / INDEX_MARKER, json.dumps({"format_version": FORMAT_VERSION}) + "\n")


def converted(index: Index) -> Index:
    """The passages of an earlier format under today's terms, in files that go when they are closed."""
    with tempfile.TemporaryDirectory() as folder:
        new = Index.in_folder(Path(folder), "a temporary index")
        with new.writing() as writer:
            copy_passages(index, writer)
            writer.describe({})
            writer.commit()
    return new
