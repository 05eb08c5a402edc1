"""Fitting a question and its paragraphs into an encoder's window."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from amgn.data.example import Example, plain_spaces
from amgn.errors import UserError


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    type_ids: list[int]
    question: range  # Token positions.
    paragraphs: list[range]
    offsets: list[tuple[int, int]]  # Each token's characters within its own paragraph.
    dropped: int


def share(lengths: Sequence[int], budget: int) -> list[int]:
    """Cut the longest lengths first, until they sum to at most `budget`."""
    kept = list(lengths)
    for done, index in enumerate(sorted(range(len(kept)), key=kept.__getitem__)):
        kept[index] = min(kept[index], -(-budget // (len(kept) - done)))
        budget -= kept[index]
    return kept


class PairEncoder:
    """Lays out `question, paragraphs` with the tokenizer's own special tokens."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        template = Tokenizer.from_str(tokenizer.to_str())
        template.no_padding()
        template.no_truncation()
        self._tokenizer = Tokenizer.from_str(template.to_str())
        self._tokenizer.post_processor = None  # It would trim offsets in ways that differ by model.
        self._tokenizer.encode_special_tokens = True  # A "</s>" in the text is text.
        probe = template.encode("a", "a")
        # One slot for each special token, and one for each of the two sequences.
        self._slots = [
            slot
            for i, slot in enumerate(zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True))
            if slot[0] is None or probe.sequence_ids.index(slot[0]) == i
        ]
        self._budget = max_length - probe.sequence_ids.count(None)

    def __call__(self, question: str, paragraphs: Sequence[str]) -> Tokens:
        asked = self._tokenizer.encode(question).ids
        # The leading space tokenises a paragraph's first word as any other.
        pieces = [self._tokenizer.encode(" " + plain_spaces(text)) for text in paragraphs]
        lengths = [len(piece) for piece in pieces]
        question_length = min(len(asked), max(self._budget // 2, self._budget - sum(lengths)))
        kept = share(lengths, self._budget - question_length)

        ids: list[int] = []
        type_ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        ranges = []
        for sequence, token, type_id in self._slots:
            if sequence is None:
                ids.append(token)
            elif sequence == 0:
                question_range = range(len(ids), len(ids) + question_length)
                ids += asked[:question_length]
            else:
                for text, piece, length in zip(paragraphs, pieces, kept, strict=True):
                    ranges.append(range(len(ids), len(ids) + length))
                    ids += piece.ids[:length]
                    offsets += _trimmed(text, piece.offsets[:length])
            type_ids += [type_id] * (len(ids) - len(type_ids))
            offsets += [(0, 0)] * (len(ids) - len(offsets))
        dropped = len(asked) - question_length + sum(lengths) - sum(kept)
        return Tokens(ids, type_ids, question_range, ranges, offsets, dropped)


def _trimmed(text: str, offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Offsets in " " + text, as offsets in `text` that start after any white space."""
    spaced = " " + text
    return [(max(end - len(spaced[start:end].lstrip()) - 1, 0), max(end - 1, 0)) for start, end in offsets]


def no_words(example: Example) -> UserError:
    return UserError(f"question {example.id!r:.80}: the tokenizer finds no word in its paragraphs")
