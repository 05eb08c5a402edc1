"""A question's nodes, as relations and node kinds see them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from amgn.text.names import same_name

QUESTION = -1  # The paragraph and the sentence of a node that stands for the question.


class Node(NamedTuple):
    """A piece of text that the reader pools into one state."""

    text: str
    paragraph: int  # Index into the question's paragraphs.
    sentence: int  # The sentence node that it starts in, counted over all the paragraphs.
    start: int  # Its characters in the paragraph's "title: sentences".
    end: int

    def part(self, start: int, end: int) -> "Node":
        """The node for `text[start:end]` of a sentence or an entity."""
        return Node(self.text[start:end], self.paragraph, self.sentence, self.start + start, self.start + end)


@dataclass
class QuestionNodes:
    """One question's nodes. `nodes["entity"]` gives those of a kind, with sentences in reading order."""

    question: str
    question_mentions: Sequence[str]
    titles: Mapping[int, str]  # Of the paragraphs that are read, by index.
    by_kind: dict[str, Sequence[Node]]

    def __getitem__(self, kind: str) -> Sequence[Node]:
        return self.by_kind[kind]

    def paragraphs(self, kind: str) -> np.ndarray:
        """The paragraph of each of the n nodes of `kind`, as (n,) integers."""
        return np.array([node.paragraph for node in self[kind]], dtype=int)

    def sentences(self, kind: str) -> np.ndarray:
        """The sentence node of each of the n nodes of `kind`, as (n,) integers."""
        return np.array([node.sentence for node in self[kind]], dtype=int)

    def share_paragraph(self, rows: str, columns: str) -> np.ndarray:
        """Whether each node of one kind is in the same paragraph as each of another: (rows, columns) bool."""
        return self.paragraphs(rows)[:, None] == self.paragraphs(columns)

    def share_sentence(self, rows: str, columns: str) -> np.ndarray:
        """Whether each node of one kind starts in the sentence of each of another: (rows, columns) bool."""
        return self.sentences(rows)[:, None] == self.sentences(columns)

    @cached_property
    def same_name(self) -> np.ndarray:
        """Whether two entities name the same thing: (entities, entities) bool."""
        names = [entity.text for entity in self["entity"]]
        return same_name(names, names)

    @cached_property
    def mentioned(self) -> np.ndarray:
        """Whether a sentence has a mention of an entity's name: (entities, sentences) bool."""
        return self.same_name @ self.share_sentence("entity", "sentence")

    @cached_property
    def asked(self) -> np.ndarray:
        """Whether the question has a mention of an entity's name: (entities,) bool."""
        return same_name([entity.text for entity in self["entity"]], self.question_mentions).sum(axis=1) > 0


# A kind of node is a function that finds them. It may read the entities and the sentences.
NodeKind = Callable[[QuestionNodes], Iterable[Node]]
