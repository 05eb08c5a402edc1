"""Faults that the user can mend, and how commands report them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LONGEST_MESSAGE = 1_000


class UserError(ValueError):
    """A fault in a file or a setting. Its message is all that the user needs."""


class CutOffError(UserError):
    """A file ends inside a value."""


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def regular_file(path: Path) -> Path:
    """`path`, unless it is missing or is a pipe or a device, which could block or never end."""
    if not path.is_file():
        raise UserError(f"{path} is not a regular file" if path.exists() else f"No such file: {path}")
    return path


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """End with one line and status 1 on a fault in the user's files, settings or machine."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader of our output has left, which is no fault.
    except (UserError, OSError, MemoryError) as error:
        text = "out of memory" if isinstance(error, MemoryError) else str(error)
        if len(text) > _LONGEST_MESSAGE:
            text = f"{text[: _LONGEST_MESSAGE // 2]} ... {text[-_LONGEST_MESSAGE // 2 :]}"
        print("error:", printable(" ".join(map(str.strip, text.split("\n")))), file=sys.stderr)
        raise SystemExit(1) from None
