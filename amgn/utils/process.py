"""Starting and ending a command quickly. torch and transformers make a million objects that never die."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # At Python's default, a third of start-up goes to collecting.


@contextmanager
def quick_process() -> Iterator[None]:
    """For a program's whole life: collect garbage seldom, and after a success do not free each object."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    succeeded = False

    @atexit.register  # Before any other, so that it runs last.
    def leave() -> None:
        if succeeded:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    try:
        yield
    except SystemExit as end:
        succeeded = not end.code
        raise
