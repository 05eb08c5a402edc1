"""Where a piece of a paragraph stands. A `TextSpan` is a dict of the fields of a `Quote`."""

from bisect import bisect_right
from typing import Any

from amgn.data.example import Example
from amgn.text.words import whole_words

TextSpan = dict[str, Any]


class TextSpans:
    def __init__(self, example: Example, index: int) -> None:
        self._index, self._paragraph = index, example.paragraphs[index]
        self._text, self._spans = self._paragraph.layout()

    def sentence(self, index: int) -> TextSpan:
        """The span of the sentence that has this index in the paragraph."""
        return self.between(*self._spans[index])

    def sentences_under(self, start: int, end: int) -> list[int]:
        """The indices of those that a span of characters touches."""
        first, last = (self.between(at, at)["sentence"] for at in (start, end - 1))
        return [index for index in self._spans if first <= index <= last]

    def words(self, start: int, end: int) -> TextSpan:
        """As `between`, widened to whole words."""
        return self.between(*whole_words(self._text, start, end))

    def between(self, start: int, end: int) -> TextSpan:
        """The span of these characters of the paragraph's `layout()` text, less white space at its ends."""
        # The title counts as part of the first sentence.
        rank = max(bisect_right([first for first, _ in self._spans.values()], start) - 1, 0)
        return {
            "text": self._text[start:end].strip(),
            "title": self._paragraph.display_title,
            "paragraph": self._index,
            "sentence": list(self._spans)[rank],
            "start": end - len(self._text[start:end].lstrip()),
            "file": self._paragraph.file,
            "line": self._paragraph.line,
            "page": self._paragraph.page,
            "id": self._paragraph.id,
        }
