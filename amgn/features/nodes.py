"""Graph nodes and token spans, as the text that they stand for."""

from amgn.data.example import Example
from amgn.features.features import Features
from amgn.features.labels import occurrences
from amgn.features.spans import TextSpan, TextSpans
from amgn.text.words import number_words


class Nodes:
    """Nodes count from the entities on to the sentences."""

    def __init__(self, example: Example, features: Features) -> None:
        self.example, self.features = example, features
        self._spans = {p: TextSpans(example, p) for p in set(features.token_paragraph) - {-1}}
        ends = zip(features.entity_start, features.entity_end, strict=True)
        self.entities = [
            self._spans[features.token_paragraph[start]].between(*self._chars(start, end - 1))
            for start, end in ends
        ]
        self.sentences = [
            self._spans[features.token_paragraph[token]].sentence(index)
            for token, index in zip(features.sentence_start, features.sentence_index, strict=True)
        ]

    def _chars(self, first: int, last: int) -> tuple[int, int]:
        return self.features.char_start[first], self.features.char_end[last]

    def span(self, first: int, last: int) -> TextSpan:
        """From one token to another of the same paragraph, widened to whole words."""
        return self._spans[self.features.token_paragraph[first]].words(*self._chars(first, last))

    def word_numbers(self) -> list[int]:
        """For each token, as `number_words` gives them."""
        features = self.features
        texts = {p: self.example.paragraphs[p].layout()[0] for p in self._spans}
        tokens = zip(features.token_paragraph, features.char_start, features.char_end, strict=True)
        return number_words(texts, tokens)

    def sentence_keys(self) -> list[tuple[int, int]]:
        return [(sentence["paragraph"], sentence["sentence"]) for sentence in self.sentences]

    def asked(self) -> list[bool]:
        """Whether the question names each entity."""
        question = self.example.question
        return [any(whole for _, _, whole, _ in occurrences(e["text"], question)) for e in self.entities]
