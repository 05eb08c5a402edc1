"""How much text is read: less into memory than into a saved index."""

from dataclasses import dataclass
from typing import Self

MAX_FILE_BYTES = 100_000_000  # Of a file that is read whole, and of one record of a file that is streamed.
MAX_BYTES, MAX_PASSAGES = 100_000_000, 500_000
MAX_SAVED_BYTES, MAX_SAVED_PASSAGES = 100_000_000_000, 25_000_000


class OverLimitError(Exception):
    """Not a `UserError`, since one of those leaves out only the file that is being read."""


@dataclass
class Allowance:
    """What one reading of documents may take, and what it has taken."""

    max_bytes: int
    max_passages: int
    advice: str = ""
    bytes: int = 0
    passages: int = 0

    @classmethod
    def in_memory(cls) -> Self:
        return cls(MAX_BYTES, MAX_PASSAGES, ". For more, make an index with `amgn index`.")

    @classmethod
    def on_disk(cls) -> Self:
        return cls(MAX_SAVED_BYTES, MAX_SAVED_PASSAGES)

    def take_bytes(self, count: int) -> None:
        self.bytes += count
        if self.bytes > self.max_bytes:
            raise self._over(f"{self.max_bytes // 10**6:,} MB")

    def take_passages(self, count: int) -> None:
        self.passages += count
        if self.passages > self.max_passages:
            raise self._over(f"{self.max_passages:,} paragraphs")

    def _over(self, limit: str) -> OverLimitError:
        return OverLimitError(f"the documents are over the limit of {limit}{self.advice}")
