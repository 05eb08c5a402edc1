"""Paragraph and question nodes with their relations, as in HGN, and DFGN's links from a title."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from amgn.graph.nodes import QUESTION, Node, QuestionNodes
from amgn.graph.relations import relation
from amgn.text.names import find_title


def paragraph_nodes(nodes: QuestionNodes) -> Iterator[Node]:
    """One node for each paragraph, over all of it that is read."""
    for _, run in groupby(nodes["sentence"], key=lambda sentence: sentence.paragraph):
        sentences = list(run)
        yield sentences[0]._replace(text=" ".join(s.text for s in sentences), end=sentences[-1].end)


def question_nodes(nodes: QuestionNodes) -> Iterator[Node]:
    """One node for the question."""
    yield Node(nodes.question, QUESTION, QUESTION, 0, len(nodes.question))


@relation("sentence", "paragraph")
def in_paragraph(nodes: QuestionNodes) -> np.ndarray:
    """A sentence and its paragraph."""
    return nodes.share_paragraph("sentence", "paragraph")


@relation("sentence", "paragraph")
def names_title(nodes: QuestionNodes) -> list[list[bool]]:
    """A sentence and another paragraph whose title it names. It stands in for HGN's hyperlinks."""
    return [
        [
            sentence.paragraph != other.paragraph
            and find_title(nodes.titles[other.paragraph], sentence.text) is not None
            for other in nodes["paragraph"]
        ]
        for sentence in nodes["sentence"]
    ]


@relation("paragraph", "paragraph")
def other_paragraph(nodes: QuestionNodes) -> np.ndarray:
    """Any two paragraphs."""
    return ~nodes.share_paragraph("paragraph", "paragraph")


@relation("paragraph", "question")
def question_paragraph(nodes: QuestionNodes) -> np.ndarray:
    """The question and every paragraph."""
    return np.ones((len(nodes["paragraph"]), len(nodes["question"])), dtype=bool)


@relation("entity", "question")
def in_question(nodes: QuestionNodes) -> np.ndarray:
    """The question and the entities that it names."""
    return nodes.asked[:, None].repeat(len(nodes["question"]), axis=1)


@relation("entity", "entity")
def title_entity(nodes: QuestionNodes) -> np.ndarray:
    """An entity of a title, and the other entities of its paragraph."""
    central = np.array([e.start < len(nodes.titles[e.paragraph]) for e in nodes["entity"]], dtype=bool)
    return central[:, None] & nodes.share_paragraph("entity", "entity")
