"""DecompRC's settings."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from amgn.config import Positive, ReaderConfig


class DecompRCConfig(ReaderConfig):
    kind: Literal["decomprc"] = "decomprc"
    decompositions: Path | None = None  # The pointers' labels. None is the packaged, model-labelled ones.
    decomposition_repeats: Positive = 4  # In each epoch, since there are few of them.
    held_out_every: int = Field(default=7, ge=2)  # One question in this many trains the scorer instead.
    route_floor: float = Field(default=0.02, ge=0, le=1)  # A decomposition must be likelier to be tried.
