"""Directed links that order the dates, and the numbers, of different paragraphs."""

import re
from collections.abc import Callable

import numpy as np

from amgn.graph.nodes import Node, QuestionNodes
from amgn.graph.relations import relation
from amgn.text.mentions import MONTHS
from amgn.text.quantities import Value, date, number

_MONTH = f"(?:{'|'.join(MONTHS)})"
# An entity must be nothing but a date or a number, so that "Apollo 11" and "Expo 1967" are neither.
_DATE = re.compile(rf"(?:\d\d?\s+)?{_MONTH}(?:\s+\d\d?)?,?\s+\d{{3,4}}|1\d{{3}}|20\d\d")
_NUMBER = re.compile(r"(-?)[$£€]?\d[\d,]*(?:\.\d+)?(?:%|(?:\s+[a-z]+)*)")
_SCALE_WORD = 10  # Characters after a number that may hold a word such as "million".


def _date(entity: Node, sentence: Node) -> Value | None:
    return date(entity.text) if _DATE.fullmatch(entity.text) else None


def _number(entity: Node, sentence: Node) -> Value | None:
    if _DATE.fullmatch(entity.text) or not (found := _NUMBER.fullmatch(entity.text)):
        return None
    value = number(sentence.text[entity.start - sentence.start : entity.end - sentence.start + _SCALE_WORD])
    return (-value[0],) if value and found[1] else value


def _less(nodes: QuestionNodes, read: Callable[[Node, Node], Value | None]) -> np.ndarray:
    """(entities, entities) bool. Dates are compared as far as both go, so 1920 is not before May 1920."""
    entities = nodes["entity"]
    values = {i: v for i, e in enumerate(entities) if (v := read(e, nodes["sentence"][e.sentence]))}
    less = np.zeros((len(entities), len(entities)), dtype=bool)
    for i, left in values.items():
        less[i, [j for j, right in values.items() if left[: len(right)] < right[: len(left)]]] = True
    return less & ~nodes.share_paragraph("entity", "entity")


@relation("entity", "entity", directed=True)
def earlier(nodes: QuestionNodes) -> np.ndarray:
    """A date receives from each date of another paragraph that it is earlier than."""
    return _less(nodes, _date)


@relation("entity", "entity", directed=True)
def later(nodes: QuestionNodes) -> np.ndarray:
    """A date receives from each date of another paragraph that it is later than."""
    return _less(nodes, _date).T


@relation("entity", "entity", directed=True)
def smaller(nodes: QuestionNodes) -> np.ndarray:
    """A number receives from each number of another paragraph that it is smaller than."""
    return _less(nodes, _number)


@relation("entity", "entity", directed=True)
def larger(nodes: QuestionNodes) -> np.ndarray:
    """A number receives from each number of another paragraph that it is larger than."""
    return _less(nodes, _number).T
