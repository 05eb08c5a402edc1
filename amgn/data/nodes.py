"""Graph nodes and token spans, as the text that they stand for."""

from amgn.data.answers import occurrences
from amgn.data.example import Example
from amgn.data.features import Features
from amgn.data.places import Place, Places


class Nodes:
    """Nodes count from the entities on to the sentences."""

    def __init__(self, example: Example, features: Features) -> None:
        self.example, self.features = example, features
        self._places = {p: Places(example, p) for p in set(features.token_paragraph) - {-1}}
        ends = zip(features.entity_start, features.entity_end, strict=True)
        self.entities = [self.span(start, end - 1) for start, end in ends]
        self.sentences = [
            self._places[features.token_paragraph[token]].sentence(index)
            for token, index in zip(features.sentence_start, features.sentence_index, strict=True)
        ]

    def span(self, first: int, last: int) -> Place:
        """From one token to another of the same paragraph."""
        features = self.features
        places = self._places[features.token_paragraph[first]]
        return places.between(features.char_start[first], features.char_end[last])

    def sentence_keys(self) -> list[tuple[int, int]]:
        return [(sentence["paragraph"], sentence["sentence"]) for sentence in self.sentences]

    def asked(self) -> list[bool]:
        """Whether the question names each entity."""
        question = self.example.question
        return [any(whole for _, _, whole, _ in occurrences(e["text"], question)) for e in self.entities]
