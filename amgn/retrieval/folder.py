"""A saved index's folder: a file with the format's version, and tantivy's files beside it.

tantivy never changes a file that it has committed, and a commit is one rename. The manifest is among what it
commits, so a writer that dies at any moment leaves the previous index whole.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from amgn.data.fields import is_unicode
from amgn.errors import UserError
from amgn.retrieval.documents.files import INDEX_MARKER, display_name, is_index
from amgn.retrieval.index import Index, Writer
from amgn.retrieval.manifest import Manifest
from amgn.utils.atomic import partials_of, write_text
from amgn.utils.json_text import load_object

FORMAT_VERSION = 1

_LOCK = ".amgn-index.lock"
_LOCK_SECONDS = 2  # Time for a killed command to let go.
_COMMIT, _MANAGED = "meta.json", ".managed.json"  # tantivy's lists of its committed files, and of all.


def _check_version(folder: Path) -> None:
    version = load_object(folder / INDEX_MARKER).get("format_version")
    if version != FORMAT_VERSION:
        raise UserError(
            f"{display_name(folder)} is an index of format {version!r:.20}, and this amgn reads format "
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
    if not (folder / _COMMIT).exists() or (saved := (index := _open(folder)).manifest()) is None:
        raise UserError(f"the index {display_name(folder)} is not finished. Run `amgn index` again.")
    return index, Manifest.from_json(saved, folder)


def _empty(folder: Path) -> None:
    """The marker goes last, so that what a kill leaves is still known to be ours."""
    for path in sorted(folder.iterdir(), key=lambda path: (path.name != _COMMIT, path.name == INDEX_MARKER)):
        path.unlink()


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
def write_index(folder: Path) -> Iterator[tuple[Writer, Manifest]]:
    """Yield a writer and what the index holds now. If a new index fails, nothing of it is left."""
    existed = folder.exists()
    with _claimed(folder):
        is_new = not is_index(folder)
        try:
            if is_new:
                write_text(folder / INDEX_MARKER, json.dumps({"format_version": FORMAT_VERSION}) + "\n")
            index = _open(folder)
            saved = index.manifest()
            with index.writing() as writer:
                yield writer, Manifest() if saved is None else Manifest.from_json(saved, folder)
        except BaseException:
            if is_new:
                _empty(folder)
                if not existed:
                    folder.rmdir()
            raise
        for name in (_COMMIT, _MANAGED):  # tantivy lets only their owner read these two.
            shutil.copymode(folder / INDEX_MARKER, folder / name)
