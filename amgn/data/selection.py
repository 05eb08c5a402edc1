"""What a selector hands to a reader."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Selection:
    paragraphs: list[int]  # Indices into the example's, best first.
    # The probability that two of them are the pair needed, from a selector that scores pairs.
    pairs: dict[frozenset[int], float] = field(default_factory=dict)
