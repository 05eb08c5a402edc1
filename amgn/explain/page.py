"""An explanation as one HTML page, with no script and nothing to fetch.

People share it, so it holds no paragraph or sentence that the reader did not read.
"""

import os
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from amgn.data.example import Paragraph
from amgn.explain.drawing import draw
from amgn.explain.explanation import Explanation, sentence_labels
from amgn.features.features import DROPPED
from amgn.prediction import Quote, place

_SIGNATURE = b'<meta name="generator" content="amgn">'
_LOW_CONFIDENCE = 0.5  # Under this, the model itself finds its answer less likely than not.


class Piece(NamedTuple):
    """A run of characters that is marked alike."""

    text: str
    mention: bool
    answer: bool


class Run(NamedTuple):
    """A sentence that was read."""

    pieces: list[Piece]
    label: str
    probability: float | None
    cited: bool


def is_page(path: Path) -> bool:
    """Whether amgn wrote this file, so that it is safe to replace."""
    with path.open("rb") as file:
        return _SIGNATURE in file.read(512)


def _places(paragraphs: Sequence[Paragraph]) -> list[str]:
    """Each one's place in its file, or else its id. Absolute paths lose the folders that they share."""
    files = {p.file: p.file for p in paragraphs if p.file}
    if absolute := list(filter(os.path.isabs, files)):
        shared = os.path.commonpath(list(map(os.path.dirname, absolute)))
        files |= {file: os.path.relpath(file, shared) for file in absolute}
    return [place(files[p.file], p.line, p.page) if p.file else p.id or "" for p in paragraphs]


def _paragraph(explanation: Explanation, index: int, where: str) -> dict[str, Any]:
    paragraph, prediction = explanation.example.paragraphs[index], explanation.prediction
    text, spans = paragraph.layout()

    def characters(quotes: Iterable[Quote]) -> set[int]:
        here = (quote for quote in quotes if quote.paragraph == index)
        return {i for quote in here for i in range(quote.start, quote.start + len(quote.text))}

    mentions = characters(explanation.mentions)
    source = (prediction.closest or prediction).source
    answer = characters([source] if source else [])

    def pieces(start: int, end: int) -> list[Piece]:
        runs = groupby(range(start, end), key=lambda i: (i in mentions, i in answer))
        return [Piece("".join(text[i] for i in run), *marks) for marks, run in runs]

    labels, support = sentence_labels(explanation.sentences), explanation.sentences
    cited = {(e.paragraph, e.sentence) for e in prediction.evidence}
    sentences: list[Run | None] = []  # None stands for those in a row that were not read.
    for read, keys in groupby(((index, s) for s in spans), key=labels.__contains__):
        runs = (Run(pieces(*spans[key[1]]), labels[key], support[key], key in cited) for key in keys)
        sentences += runs if read else [None]
    return {"place": where, "title": pieces(0, len(paragraph.display_title)), "sentences": sentences}


def render(explanation: Explanation) -> str:
    """Draw the page.

    Args:
        explanation: From `Pipeline.explain`. Its graph and heat maps are computed now.

    Returns:
        The whole HTML document.
    """
    from jinja2 import Environment, PackageLoader, StrictUndefined

    example, prediction = explanation.example, explanation.prediction
    places = _places([example.paragraphs[index] for index in prediction.paragraph_indices])
    graph = explanation.graph()
    environment = Environment(
        loader=PackageLoader("amgn.explain", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        question=example.question,
        prediction=prediction,
        unsure=prediction.confidence < _LOW_CONFIDENCE,
        labels=sentence_labels(explanation.sentences),
        drawing=draw(graph, explanation) if graph else None,
        chain_note=explanation.chain_note,
        read=[
            _paragraph(explanation, *read) for read in zip(prediction.paragraph_indices, places, strict=True)
        ],
        dropped=[
            f"{count:,} {name}" for name, count in zip(DROPPED, prediction.dropped, strict=False) if count
        ],
        heat_maps=[found for found in explanation.heat_maps() if found.rows and found.columns],
    )
