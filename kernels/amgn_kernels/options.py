"""The arguments of the bitmask ops, as the backends take them."""

from functools import cache
from typing import NamedTuple

from torch import Tensor


@cache
def _pack(relations: tuple[int, ...]) -> tuple[int, int]:
    return sum(bit << 3 * r for r, bit in enumerate(relations)), sum(1 << bit for bit in relations)


def drop_threshold(dropout: float) -> int:
    """A link is dropped when 24 random bits fall below this."""
    return round(dropout * 2**24)


def keep_scale(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


class Options(NamedTuple):
    relations: tuple[int, ...]  # The bit of the edge mask for each row of scores.
    slope: float
    by_sender: bool = False
    dropout: float = 0.0

    @property
    def packed_relations(self) -> int:
        """Three bits a relation, the first one lowest."""
        return _pack(self.relations)[0]

    @property
    def group_mask(self) -> int:
        return _pack(self.relations)[1]

    @property
    def drop_threshold(self) -> int:
        return drop_threshold(self.dropout)

    @property
    def keep_scale(self) -> float:
        return keep_scale(self.dropout)


class Update(NamedTuple):
    """One update of a hop."""

    score: Tensor  # (R, 2, D)
    proj: Tensor  # (D, D)
    options: Options
