"""What `amgn` and `amgn-train` have in common."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperCommand, TyperGroup

from amgn.errors import exit_on_user_error, printable

MAX_COUNT = 10**9  # Of any option that counts.


def note(line: str) -> None:
    """Say something on stderr that may hold the user's text."""
    print(printable(line), file=sys.stderr)


class Command(TyperCommand):
    """Ends with one line on a user's fault, and says so when a repeated option loses a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                print(f"note: {option.opts[0]} is given {count} times, and the last is used", file=sys.stderr)
        with _reporting():  # This prints any help.
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _reporting():
            return super().invoke(ctx)


class Group(TyperGroup):
    """The same for a command that has others beneath it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _reporting():
            return super().parse_args(ctx, args)


@contextmanager
def _reporting() -> Iterator[None]:
    with exit_on_user_error():
        try:
            yield
        finally:
            _flush_stdout()


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # On a full disk, Python would try again as it exits, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
