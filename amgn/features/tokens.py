"""Fitting a question and its paragraphs into an encoder's window, and the way back to their characters."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import islice, pairwise
from operator import itemgetter
from typing import NamedTuple

from tokenizers import Tokenizer

from amgn.data.example import Example, Paragraph
from amgn.errors import UserError
from amgn.features.relevance import Piece, Relevance, question_pieces
from amgn.text.words import plain_spaces

_LONGEST_PIECE = 400
_CHARS_PER_TOKEN = 4  # In English. Other scripts have fewer.


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    type_ids: list[int]
    question: range  # Token positions.
    paragraphs: list[range]
    offsets: list[tuple[int, int]]  # Each token's characters within its own paragraph.
    dropped: int

    def without(self, unwanted: Set[int]) -> "Tokens":
        """With the tokens at these positions taken out of the paragraphs."""
        kept = [position for position in range(len(self.ids)) if position not in unwanted]

        def moved(positions: range) -> range:
            return range(bisect_left(kept, positions.start), bisect_left(kept, positions.stop))

        return Tokens(
            [self.ids[position] for position in kept],
            [self.type_ids[position] for position in kept],
            moved(self.question),
            list(map(moved, self.paragraphs)),
            [self.offsets[position] for position in kept],
            self.dropped,
        )


class _Text(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]

    def width(self, room: int) -> int:
        """The characters of the longest piece that is kept or cut as a whole: about half the room."""
        per_token = min(self.offsets[-1][1] / len(self.ids), _CHARS_PER_TOKEN)
        return max(min(int(room / 2 * per_token), _LONGEST_PIECE), 1)

    def keep(self, pieces: Sequence[Piece], room: int) -> "_Text":
        """Up to `room` tokens, in order, from the most relevant pieces. The last one may lose its end."""
        firsts = [0, *(bisect_right(self.offsets, piece.start, key=itemgetter(1)) for piece in pieces[1:])]
        spans = list(pairwise([*firsts, len(self.ids)]))
        best = sorted(range(len(pieces)), key=lambda i: -pieces[i].relevance)
        kept = sorted(islice((token for i in best for token in range(*spans[i])), room))
        return _Text([self.ids[token] for token in kept], [self.offsets[token] for token in kept])


def share(lengths: Sequence[int], budget: int) -> list[int]:
    """Cut the longest lengths first, until they sum to at most `budget`."""
    kept = list(lengths)
    for done, index in enumerate(sorted(range(len(kept)), key=kept.__getitem__)):
        kept[index] = min(kept[index], -(-budget // (len(kept) - done)))
        budget -= kept[index]
    return kept


class PairEncoder:
    """Lays out `question, paragraphs`, or the other way round, with the tokenizer's own special tokens."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, *, question_last: bool = False) -> None:
        self._question_sequence = int(question_last)
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        probe = self._tokenizer.encode("a", "a")
        self._tokenizer.post_processor = None  # It would trim offsets in ways that differ by model.
        self._tokenizer.encode_special_tokens = True  # A "</s>" in the text is text.
        # One slot for each special token, and one for each of the two sequences.
        self._slots = [
            slot
            for i, slot in enumerate(zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True))
            if slot[0] is None or probe.sequence_ids.index(slot[0]) == i
        ]
        self._budget = max_length - probe.sequence_ids.count(None)

    def __call__(self, question: str, paragraphs: Sequence[Paragraph]) -> Tokens:
        """One sequence. If it would be too long, the longest texts lose their least relevant sentences."""
        asked, texts = self._tokenize(question, paragraphs)
        kept = self._fit_question(question, asked, paragraphs, sum(len(text.ids) for text in texts))
        return self._lay_out(question, kept, len(asked.ids) - len(kept), paragraphs, texts)

    def each(self, question: str, paragraphs: Sequence[Paragraph]) -> list[Tokens]:
        """One sequence for each paragraph. All have the same tokens of the question."""
        asked, texts = self._tokenize(question, paragraphs)
        kept = self._fit_question(question, asked, paragraphs, max((len(t.ids) for t in texts), default=0))
        return [
            self._lay_out(question, kept, len(asked.ids) - len(kept), [paragraph], [text])
            for paragraph, text in zip(paragraphs, texts, strict=True)
        ]

    def _tokenize(self, question: str, paragraphs: Sequence[Paragraph]) -> tuple[_Text, list[_Text]]:
        # The leading space tokenises a paragraph's first word as any other.
        spaced = [" " + plain_spaces(paragraph.layout()[0]) for paragraph in paragraphs]
        asked, *encoded = map(self._tokenizer.encode, [question, *spaced])
        texts = [_Text(e.ids, _trimmed(text, e.offsets)) for text, e in zip(spaced, encoded, strict=True)]
        return _Text(asked.ids, asked.offsets), texts

    def _fit_question(
        self, question: str, asked: _Text, paragraphs: Sequence[Paragraph], wanted: int
    ) -> list[int]:
        """Its kept tokens: up to half the window, or more if the paragraphs' `wanted` leave room."""
        room = max(self._budget // 2, self._budget - wanted)
        if len(asked.ids) <= room:
            return asked.ids
        return asked.keep(question_pieces(question, paragraphs, asked.width(room)), room).ids

    def _lay_out(
        self,
        question: str,
        asked: list[int],
        dropped: int,
        paragraphs: Sequence[Paragraph],
        texts: list[_Text],
    ) -> Tokens:
        lengths = [len(text.ids) for text in texts]
        rooms = share(lengths, self._budget - len(asked))
        if rooms != lengths:
            relevance = Relevance(question, paragraphs)
            texts = [
                text.keep(relevance.pieces(paragraph, text.width(room)), room)
                if room < len(text.ids)
                else text
                for paragraph, text, room in zip(paragraphs, texts, rooms, strict=True)
            ]

        ids: list[int] = []
        type_ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        ranges = []
        for sequence, token, type_id in self._slots:
            if sequence is None:
                ids.append(token)
            elif sequence == self._question_sequence:
                question_range = range(len(ids), len(ids) + len(asked))
                ids += asked
            else:
                for text in texts:
                    ranges.append(range(len(ids), len(ids) + len(text.ids)))
                    ids += text.ids
                    offsets += text.offsets
            type_ids += [type_id] * (len(ids) - len(type_ids))
            offsets += [(0, 0)] * (len(ids) - len(offsets))
        return Tokens(
            ids, type_ids, question_range, ranges, offsets, dropped + sum(lengths) - sum(map(len, ranges))
        )


def _trimmed(spaced: str, offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Offsets in " " + text, as offsets in the text that start after any white space."""
    return [
        (start - 1, end - 1)
        if spaced[start : start + 1] != " "
        else (max(end - len(spaced[start:end].lstrip()) - 1, 0), max(end - 1, 0))
        for start, end in offsets
    ]


def no_words(example: Example) -> UserError:
    """The error for a question whose paragraphs give the tokenizer nothing."""
    return UserError(f"question {example.id!r:.80}: the tokenizer finds no word in its paragraphs")


class TokenAlignment:
    def __init__(self, index: int, paragraph: Paragraph, tokens: Tokens, positions: range) -> None:
        self.index, self.cite, self.positions = index, paragraph.cite, positions
        text, self.sentences = paragraph.layout()
        offsets = tokens.offsets[positions.start : positions.stop]
        self._starts, self._ends = [start for start, _ in offsets], [end for _, end in offsets]
        self.text = plain_spaces(text)

    def tokens(self, start: int, end: int) -> range:
        """The token positions that overlap a span of characters."""
        return self.positions[bisect_right(self._ends, start) : bisect_left(self._starts, end)]

    def holds(self, start: int, end: int) -> bool:
        """Whether both ends of a span of characters are in the window."""
        return bool(self.tokens(start, start + 1) and self.tokens(end - 1, end))
