"""The options of `relation_attention`, as its backends take them. Each update of a hop has them too."""

from functools import cache
from typing import NamedTuple

from amgn_kernels.ops.dropout import drop_threshold, keep_scale


@cache
def _pack(relations: tuple[int, ...]) -> tuple[int, int]:
    return sum(bit << 3 * r for r, bit in enumerate(relations)), sum(1 << bit for bit in relations)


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
