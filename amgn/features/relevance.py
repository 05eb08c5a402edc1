"""What to keep of a question or a paragraph when there is no room for all of it."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from amgn.data.example import Paragraph
from amgn.text.words import QUESTION_WORD, stems

_SENTENCE = re.compile(r"\S.*?(?:[.?!](?=\s)|$)")
_ASKS = re.compile(rf"\b{QUESTION_WORD}\b", re.IGNORECASE)


class Piece(NamedTuple):
    """A sentence, or part of a long one. Pieces sort in the order of the text."""

    start: int  # Its first character.
    relevance: float


def _parts(text: str, start: int, end: int, width: int) -> list[tuple[int, str]]:
    """`text[start:end]` in about equal parts of up to `width` characters, each with its start."""
    parts = []
    while end - start > width:
        even = start + (end - start) // -(-(end - start) // width)
        stop = text.rfind(" ", start, even) + 1 or even
        parts.append((start, text[start:stop]))
        start = stop
    return [*parts, (start, text[start:end])]


class Relevance:
    """How much the sentences of some paragraphs bear on a question.

    A sentence gains by the question's words, and by naming one of the paragraphs, which is how a first
    hop leads to the second. A word counts for less the more of the paragraph's sentences have it.
    """

    def __init__(self, question: str, paragraphs: Sequence[Paragraph]) -> None:
        self._asked = stems(question)
        self._titles = set().union(*(stems(paragraph.display_title) for paragraph in paragraphs))

    def _score(self, texts: Sequence[str]) -> list[float]:
        found = [sorted(stems(text) & (self._asked | self._titles)) for text in texts]
        counts = Counter(word for words in found for word in words)
        return [sum(counts[word] ** -0.5 for word in words) for words in found]

    def ranks(self, paragraph: Paragraph) -> dict[int, int]:
        """Each non-blank sentence's rank, by its index. The first has 0, since the title goes with it."""
        indices = list(paragraph.layout()[1])
        scores = self._score([paragraph.sentences[index] for index in indices])
        return {
            indices[i]: rank
            for rank, i in enumerate(sorted(range(len(scores)), key=lambda i: (i > 0, -scores[i])))
        }

    def pieces(self, paragraph: Paragraph, width: int) -> list[Piece]:
        """Score the `layout()` text in pieces of up to `width` characters. The title's start is best."""
        text, sentences = paragraph.layout()
        body = [part for span in sentences.values() for part in _parts(text, *span, width)]
        scores = self._score([words for _, words in body])
        title = _parts(text, 0, body[0][0] if body else len(text), width)
        return [
            *(
                Piece(start, len(stems(words) & self._asked) if start else float("inf"))
                for start, words in title
            ),
            *(Piece(start, score) for (start, _), score in zip(body, scores, strict=True)),
        ]


def question_pieces(question: str, paragraphs: Sequence[Paragraph], width: int) -> list[Piece]:
    """Score a question in pieces of up to `width` characters: what asks, then what the paragraphs share."""
    known = set().union(*(stems(paragraph.layout()[0]) for paragraph in paragraphs))
    pieces = []
    for sentence in _SENTENCE.finditer(question):
        for start, words in _parts(question, *sentence.span(), width):
            asks = sentence[0].endswith("?") + ("?" in words) + bool(_ASKS.search(words))
            shared = len(stems(words) & known)
            pieces.append(Piece(start, asks + 2 * shared / (shared + 2)))
    return pieces
