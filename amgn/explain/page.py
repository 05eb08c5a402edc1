"""An explanation as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from amgn.data.features import DROPPED
from amgn.explanation import Explanation, sentence_labels
from amgn.prediction import Quote

_SIGNATURE = b'<meta name="generator" content="amgn">'


class Piece(NamedTuple):
    """A run of characters that is marked alike."""

    text: str
    mention: bool
    answer: bool


class Run(NamedTuple):
    """A sentence or, with no label, a title or text that the reader did not reach."""

    pieces: list[Piece]
    label: str | None = None
    probability: float | None = None
    cited: bool = False


def is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE in file.read(512)


def _paragraph(explanation: Explanation, index: int) -> dict[str, Any]:
    paragraph, prediction = explanation.example.paragraphs[index], explanation.prediction
    text, spans = paragraph.layout()

    def characters(quotes: Iterable[Quote]) -> set[int]:
        here = (quote for quote in quotes if quote.paragraph == index)
        return {i for quote in here for i in range(quote.start, quote.start + len(quote.text))}

    mentions = characters(explanation.mentions)
    answer = characters([prediction.source] if prediction.source else [])

    def pieces(start: int, end: int) -> list[Piece]:
        runs = groupby(range(start, end), key=lambda i: (i in mentions, i in answer))
        return [Piece("".join(text[i] for i in run), *marks) for marks, run in runs]

    labels, support = sentence_labels(explanation.sentences), explanation.sentences
    cited = {(e.paragraph, e.sentence) for e in prediction.evidence}
    return {
        "paragraph": paragraph,
        "title": pieces(0, len(paragraph.display_title)),
        "sentences": [
            Run(pieces(*span), labels.get((index, s)), support.get((index, s)), (index, s) in cited)
            for s, span in spans.items()
        ],
    }


def render(explanation: Explanation) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    example, prediction = explanation.example, explanation.prediction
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
        labels=sentence_labels(explanation.sentences),
        chain_note=explanation.chain_note,
        read=[_paragraph(explanation, index) for index in prediction.paragraph_indices],
        others=[example.paragraphs[i] for i in example.readable() if i not in prediction.paragraph_indices],
        dropped=[
            f"{count:,} {name}" for name, count in zip(DROPPED, prediction.dropped, strict=True) if count
        ],
        heat_maps=[found for found in explanation.heat_maps() if found.rows and found.columns],
    )
