"""What the reader sees of one question: tokens, nodes, edges and targets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

ANSWER_TYPES = ("span", "yes", "no")
NO_ANSWER = len(ANSWER_TYPES)  # One more type, for a reader that abstains.
NO_SPAN = -1
UNLABELLED = -1  # A sentence's support, when the question has no supporting facts.

# What `Features.dropped` counts, in order.
DROPPED = (
    "tokens cut",
    "sentences cut",
    "sentences over the cap",
    "entities over the cap",
    "answers not in the text",
    "facts not in the text",
)


@dataclass
class Features:
    """Lists of integers only, so that a row of Arrow holds one. Spans are half-open token ranges."""

    input_ids: list[int]
    type_ids: list[int]
    question: list[int]  # Its span.
    token_paragraph: list[int]  # Index into the example's paragraphs, or -1 outside them.
    char_start: list[int]  # Each token's place in its paragraph's `layout()` text.
    char_end: list[int]
    entity_start: list[int]
    entity_end: list[int]
    sentence_start: list[int]
    sentence_end: list[int]
    sentence_index: list[int]  # Within its paragraph, as in the file.
    # Flat positions of the non-zero cells of the (planes, N, N) bitmask over this question's own N nodes.
    edge_cells: list[int]
    edge_bits: list[int]
    dropped: list[int]
    support: list[int] = field(default_factory=list)  # 1, 0 or UNLABELLED for each sentence.
    answer: list[int] = field(default_factory=lambda: [0, NO_SPAN, NO_SPAN])  # Type, first and last token.
    # The nodes of the schema's other kinds: how many each kind has, and then all their spans.
    other_counts: list[int] = field(default_factory=list)
    other_start: list[int] = field(default_factory=list)
    other_end: list[int] = field(default_factory=list)

    @property
    def node_counts(self) -> list[int]:
        """How many nodes there are of each kind, in the schema's order."""
        return [len(self.entity_start), len(self.sentence_start), *self.other_counts]

    @property
    def node_spans(self) -> list[tuple[int, int]]:
        """Every node's tokens: the entities, the sentences, then the other kinds."""
        starts = self.entity_start + self.sentence_start + self.other_start
        return list(zip(starts, self.entity_end + self.sentence_end + self.other_end, strict=True))


def report_dropped(rows: Iterable[Sequence[int]]) -> str:
    """One line from each question's `Features.dropped`."""
    totals: Counter[str] = Counter()
    affected: Counter[str] = Counter()
    for row in rows:
        counts = {name: count for name, count in zip(DROPPED, row, strict=True) if count}
        totals.update(counts)
        affected.update(counts.keys())
    parts = [f"{totals[name]:,} {name} ({affected[name]:,} questions)" for name in DROPPED if totals[name]]
    return "dropped: " + (", ".join(parts) or "nothing")
