"""CogQA's settings."""

from typing import Literal

from pydantic import Field

from amgn.config import Positive, ReaderConfig, Width


class CogQAConfig(ReaderConfig):
    kind: Literal["cogqa"] = "cogqa"
    node_dim: Width = 300
    hop_spans: Positive = 3  # The most that one paragraph leads to.
    extra_paragraphs: int = Field(default=2, ge=0)  # That hops may add to the selector's.
