"""Graph nodes and token spans, as the text that they stand for."""

from bisect import bisect_right
from typing import Any

from amgn.data.example import Example
from amgn.data.features import Features


class Nodes:
    """Each place is a dict of the fields of a `Quote`. Nodes count from the entities on to the sentences."""

    def __init__(self, example: Example, features: Features) -> None:
        self._example, self._features = example, features
        self._layouts = {p: example.paragraphs[p].layout() for p in set(features.token_paragraph) - {-1}}
        ends = zip(features.entity_start, features.entity_end, strict=True)
        self.entities = [self.span(start, end - 1) for start, end in ends]
        self.sentences = []
        for token, index in zip(features.sentence_start, features.sentence_index, strict=True):
            paragraph = features.token_paragraph[token]
            self.sentences.append(self._place(paragraph, *self._layouts[paragraph][1][index]))

    def span(self, first: int, last: int) -> dict[str, Any]:
        """From one token to another of the same paragraph."""
        features = self._features
        return self._place(
            features.token_paragraph[first], features.char_start[first], features.char_end[last]
        )

    def _place(self, index: int, start: int, end: int) -> dict[str, Any]:
        paragraph, (text, spans) = self._example.paragraphs[index], self._layouts[index]
        # The title counts as part of the first sentence.
        rank = max(bisect_right([first for first, _ in spans.values()], start) - 1, 0)
        return {
            "text": text[start:end].strip(),
            "title": paragraph.display_title,
            "paragraph": index,
            "sentence": list(spans)[rank],
            "start": end - len(text[start:end].lstrip()),
            "file": paragraph.file,
            "line": paragraph.line,
        }
