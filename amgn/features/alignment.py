"""The parts of one paragraph that fit the encoder, and the way between its characters and its tokens."""

from bisect import bisect_left, bisect_right

from amgn.data.example import Paragraph
from amgn.features.tokens import Tokens
from amgn.text.spaces import plain_spaces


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
