"""Who may read an index: nobody who could not read each of its documents."""

import os
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


def barred(paths: Iterable[Path], group: int | None = None) -> int:
    """The mode bits of the group and of others, if some of them cannot read all these files and folders.

    `group` is that of the index, by default the one that this process gives to its files.
    """
    group = os.getegid() if group is None and hasattr(os, "getegid") else group

    def lacks(path: Path, for_group: int, for_others: int) -> int:
        status = path.stat()
        others = 0 if status.st_mode & for_others else _OTHERS
        return others | (
            0 if status.st_mode & (for_group if status.st_gid == group else for_others) else _GROUP
        )

    @cache
    def on_the_way(folder: Path) -> int:
        above = on_the_way(folder.parent) if folder.parent != folder else 0
        return above | lacks(folder, stat.S_IXGRP, stat.S_IXOTH)

    bits = 0
    for path in (path.resolve() for path in paths):
        bits |= lacks(path, stat.S_IRGRP, stat.S_IROTH) | on_the_way(path.parent)
    return bits


def bar(path: Path, bits: int) -> None:
    """Take these bits from its mode."""
    if (mode := stat.S_IMODE(path.stat().st_mode)) & bits:
        path.chmod(mode & ~bits)
