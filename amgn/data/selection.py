"""What a selector hands to a reader."""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Selection:
    paragraphs: list[int]  # Indices into the example's, best first.
    # The probability that two of them are the pair needed, from a selector that scores pairs.
    pairs: dict[frozenset[int], float] = field(default_factory=dict)

    def around(self, cited: Collection[int]) -> "Selection":
        """Only the paragraphs `cited`, and the likeliest of the pairs that have most of them."""
        pair = max(self.pairs, key=lambda p: (len(p.intersection(cited)), self.pairs[p]), default=frozenset())
        kept = pair.union(cited)
        pairs = {pair: probability for pair, probability in self.pairs.items() if pair <= kept}
        return Selection([index for index in self.paragraphs if index in kept], pairs)
