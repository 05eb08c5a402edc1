"""Writing this package's small result files."""

import os
from pathlib import Path


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that a run which is cut short leaves it whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
