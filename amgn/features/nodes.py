"""Graph nodes and token spans, as the text that they stand for."""

from collections.abc import Iterable
from functools import cached_property

from amgn.data.example import Example
from amgn.features.features import Features
from amgn.features.labels import occurrences
from amgn.features.spans import TextSpan, TextSpans
from amgn.graph.build import blocks
from amgn.graph.schema import BASE_KINDS
from amgn.text.words import number_words


class Nodes:
    """A question's nodes, numbered from the entities on to the sentences and then any other kinds.

    Args:
        example: The question.
        features: What the reader saw of it.
        kinds: The schema's node kinds. Without them, only the entities and sentences are known.
    """

    def __init__(self, example: Example, features: Features, kinds: Iterable[str] = BASE_KINDS) -> None:
        self.example, self.features = example, features
        self.blocks = dict(zip(kinds, blocks(features.node_counts), strict=False))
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

    @cached_property
    def kinds(self) -> list[str]:
        """Each node's kind."""
        return [kind for kind, block in self.blocks.items() for _ in range(block.start, block.stop)]

    @cached_property
    def places(self) -> list[TextSpan | None]:
        """Where each node stands in the paragraphs. One that is in the question has no place."""
        places: list[TextSpan | None] = [*self.entities, *self.sentences]
        for kind, (start, end) in list(zip(self.kinds, self.features.node_spans, strict=False))[
            len(places) :
        ]:
            spans = self._spans.get(paragraph := self.features.token_paragraph[start])
            first, last = self._chars(start, end - 1)
            if kind == "paragraph":  # All of it would be too long, and could hold text that was not read.
                title = self.example.paragraphs[paragraph].display_title
                first, last = (0, len(title)) if title and not first else self._chars(start, start)
            places.append(spans.between(first, last) if spans else None)
        return places

    def _chars(self, first: int, last: int) -> tuple[int, int]:
        return self.features.char_start[first], self.features.char_end[last]

    def span(self, first: int, last: int, *, whole_words: bool = True) -> TextSpan:
        """From one token to another of the same paragraph, widened to whole words unless told not to."""
        spans = self._spans[self.features.token_paragraph[first]]
        return (spans.words if whole_words else spans.between)(*self._chars(first, last))

    def word_numbers(self) -> list[int]:
        """For each token, as `number_words` gives them."""
        features = self.features
        texts = {p: self.example.paragraphs[p].layout()[0] for p in self._spans}
        tokens = zip(features.token_paragraph, features.char_start, features.char_end, strict=True)
        return number_words(texts, tokens)

    def sentence_keys(self) -> list[tuple[int, int]]:
        """Each sentence node's paragraph, and its index within that."""
        return [(sentence["paragraph"], sentence["sentence"]) for sentence in self.sentences]

    def asked(self) -> list[bool]:
        """Whether the question names each entity."""
        question = self.example.question
        return [any(whole for _, _, whole, _ in occurrences(e["text"], question)) for e in self.entities]
