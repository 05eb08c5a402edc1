"""Writing a file so that it is whole or absent."""

import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from amgn.errors import UserError

PARTIAL = ".partial"

_NAME_CHARS = 50  # At four bytes each, a partial file's name still fits any file system.


def refuse_to_replace(out: Path, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuse anything but an earlier output: swapped arguments must not cost the user their data."""
    if out.exists() and not out.is_file():
        raise UserError(f"the output must be a regular file, and {out} is not")
    if out.exists() and out.stat().st_size and not is_ours(out):
        raise UserError(f"{out} exists and is not {kind}. Choose another name.")


def _partial_prefix(path: Path) -> str:
    return f".{path.name[:_NAME_CHARS]}."


def partials_of(path: Path) -> list[Path]:
    """What writers of `path` have left half written, or are writing now."""
    return [p for p in path.parent.glob(f".*{PARTIAL}") if p.name.startswith(_partial_prefix(path))]


def private_as(path: Path) -> int:
    """The mode for a new file that holds what `path` will: no more open than it, but open to its owner."""
    return stat.S_IMODE(path.stat().st_mode) & 0o666 | 0o600 if path.exists() else 0o666


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces `path` once the block has succeeded, and takes over its mode."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{_partial_prefix(path)}{secrets.token_hex(6)}{PARTIAL}")
    try:
        partial.touch(private_as(path), exist_ok=False)
        wanted = (path if path.exists() else partial).stat()
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        _take_over(partial, wanted)
        partial.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def _take_over(partial: Path, wanted: os.stat_result) -> None:
    mode, ours = stat.S_IMODE(wanted.st_mode), partial.stat()
    if (ours.st_uid, ours.st_gid) != (wanted.st_uid, wanted.st_gid):
        try:
            os.chown(partial, wanted.st_uid if os.geteuid() == 0 else -1, wanted.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # Our group gets no more than anyone.
    partial.chmod(mode)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")
