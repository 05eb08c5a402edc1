"""Tables of named things that another package can add to, by an entry point or by a call."""

import re
import sys
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Generic, TypeVar

from amgn.errors import UserError
from amgn.utils.checksums import checksum_bytes, digest_files

T = TypeVar("T")

NAME = r"^[a-z][a-z0-9_-]{0,63}$"
_THIS_PROCESS = uuid.uuid4().hex


class Registry(Generic[T]):
    """Finds a name among the built-in things, then the registered ones, then the installed entry points.

    A name is only ever a key. Nothing is imported unless an installed package declares it as an entry point,
    so a saved model's files cannot choose what code runs.

    Args:
        what: What one of the things is called in a message.
        group: The group of entry points.
        built_in: The project's own things by name.
        fits: Whether another package's object is such a thing.
        expected: Says what `fits` wants.
    """

    def __init__(
        self, what: str, group: str, built_in: Mapping[str, T], fits: Callable[[Any], bool], expected: str
    ) -> None:
        self._what, self._group, self._built_in = what, group, built_in
        self._fits, self._expected = fits, expected
        self._added: dict[str, T] = {}

    def register(self, name: str, thing: T) -> None:
        """Add `thing` for this process, in place of any that was added under that name."""
        if name in self._built_in:
            raise UserError(f"the {self._what} {name!r} is built in. Choose another name.")
        if not re.fullmatch(NAME, name):
            raise UserError(f"{name!r} cannot name a {self._what}: use lower-case letters, digits, _ and -")
        if not self._fits(thing):
            raise UserError(f"the {self._what} {name!r} must be {self._expected}, got {thing!r:.80}")
        self._added[name] = thing

    def names(self) -> list[str]:
        """Every name that can be looked up, the built-in ones first."""
        others = {*self._added, *entry_points(group=self._group).names}
        return list(dict.fromkeys([*self._built_in, *sorted(others)]))

    def __contains__(self, name: object) -> bool:
        return name in self._built_in or name in self._added or name in self.names()

    def __getitem__(self, name: str) -> T:
        if name in self._built_in:
            return self._built_in[name]
        if name not in self._added:
            self.register(name, self._load(name))
        return self._added[name]

    def _load(self, name: str) -> T:
        points = {point.value: point for point in entry_points(group=self._group) if point.name == name}
        if not points:
            raise UserError(
                f"the {self._what} {name!r:.80} is not installed. Install the package that adds it, or "
                f"choose from {', '.join(self.names())}"
            )
        if len(points) > 1:
            raise UserError(f"two installed packages add the {self._what} {name!r}: {' and '.join(points)}")
        ((target, point),) = points.items()
        try:
            return point.load()
        except Exception as error:  # Another package's import can raise anything.
            raise UserError(f"cannot load the {self._what} {name!r} from {target}: {error!r}") from error


def digest_plugin(code: Callable[..., Any]) -> str:
    """A name for what a function or class does, for a cache's key.

    Args:
        code: A plug-in. The project's own code gives "", because caches already depend on all of it.

    Returns:
        A digest of every file of its package, and of the values that it was made with. Code that has no file,
        as in a notebook, gets a new digest in each process.
    """
    if isinstance(code, partial):
        return checksum_bytes(repr([digest_plugin(code.func), code.args, code.keywords]).encode())
    package = code.__module__.partition(".")[0]
    if package == "amgn":
        return ""
    module = sys.modules.get(package)
    files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*"))]
    files = files or [Path(getattr(module, "__file__", None) or "")]
    files = [file for file in files if file.is_file() and file.suffix != ".pyc"]
    values = [cell.cell_contents for cell in getattr(code, "__closure__", None) or ()]
    made_with = [getattr(code, "__qualname__", code), getattr(code, "__defaults__", None), values]
    return checksum_bytes(repr([digest_files(files) if files else _THIS_PROCESS, made_with]).encode())
