"""What the reader sees of one question: tokens, nodes, edges and targets."""

from dataclasses import dataclass, field

ANSWER_TYPES = ("span", "yes", "no")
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
    edge_cells: list[int]  # Flat positions of the non-zero cells of the (N, N) bitmask.
    edge_bits: list[int]
    dropped: list[int]
    support: list[int] = field(default_factory=list)  # 1, 0 or UNLABELLED for each sentence.
    answer: list[int] = field(default_factory=lambda: [0, NO_SPAN, NO_SPAN])  # Type, first and last token.
