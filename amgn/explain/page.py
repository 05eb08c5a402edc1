"""An explanation as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from amgn.data.features import DROPPED
from amgn.explain import Explanation

_SIGNATURE = b'<meta name="generator" content="amgn">'
_SHOWN_ENTITIES = 14  # A heat map of all 80 could not be read.
_PANELS = {
    "ee": [("entities", "entities")],
    "es": [("entities", "sentences"), ("sentences", "entities")],
    "ss": [("sentences", "sentences")],
}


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


def _labels(explanation: Explanation) -> dict[tuple[int, int], str]:
    """By paragraph and sentence."""
    return {(s["paragraph"], s["sentence"]): f"S{n}" for n, s in enumerate(explanation.nodes.sentences, 1)}


def _paragraph(explanation: Explanation, index: int) -> dict[str, Any]:
    paragraph, prediction = explanation.example.paragraphs[index], explanation.prediction
    text, spans = paragraph.layout()

    def characters(quotes: list[dict[str, Any]]) -> set[int]:
        here = (quote for quote in quotes if quote["paragraph"] == index)
        return {i for quote in here for i in range(quote["start"], quote["start"] + len(quote["text"]))}

    mentions = characters(explanation.nodes.entities)
    answer = characters([vars(prediction.source)] if prediction.source else [])

    def pieces(start: int, end: int) -> list[Piece]:
        runs = groupby(range(start, end), key=lambda i: (i in mentions, i in answer))
        return [Piece("".join(text[i] for i in run), *marks) for marks, run in runs]

    labels = _labels(explanation)
    support = dict(zip(labels, explanation.support, strict=True))
    cited = {(e.paragraph, e.sentence) for e in prediction.evidence}
    return {
        "paragraph": paragraph,
        "title": pieces(0, len(paragraph.display_title)),
        "sentences": [
            Run(pieces(*span), labels.get((index, s)), support.get((index, s)), (index, s) in cited)
            for s, span in spans.items()
        ],
    }


def _heat_maps(explanation: Explanation) -> Iterator[dict[str, Any]]:
    nodes, labels = explanation.nodes, _labels(explanation)
    places, count = nodes.entities + nodes.sentences, len(nodes.entities)
    kinds = ["entity"] * count + ["sentence"] * len(nodes.sentences)
    node_at = {
        (kind, p["paragraph"], p["start"]): n for n, (kind, p) in enumerate(zip(kinds, places, strict=True))
    }
    chain = [node_at[step.kind, step.paragraph, step.start] for step in explanation.prediction.chain]
    heard = [sum(float(layer.weights[:, n].sum()) for layer in explanation.attention) for n in range(count)]
    shown = {
        "entities": sorted(sorted(range(count), key=lambda n: (n not in chain, -heard[n]))[:_SHOWN_ENTITIES]),
        "sentences": list(range(count, len(places))),
    }

    def name(node: int) -> str:
        label = labels[places[node]["paragraph"], places[node]["sentence"]]
        return f"{label} {places[node]['text']}" if node < count else label

    for layer in explanation.attention:
        walked = set(pairwise(chain)) if layer.hop == 0 else set()
        weights = layer.weights.tolist()
        for rows, columns in _PANELS[layer.group]:
            if shown[rows] and shown[columns]:
                yield {
                    "hop": layer.hop + 1,
                    "caption": f"{layer.group.upper()}: {rows} attend to {columns}",
                    "columns": [name(j) for j in shown[columns]],
                    "rows": [
                        (name(i), [(weights[i][j], (i, j) in walked) for j in shown[columns]])
                        for i in shown[rows]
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
        labels=_labels(explanation),
        read=[_paragraph(explanation, index) for index in prediction.paragraph_indices],
        others=[example.paragraphs[i] for i in example.readable() if i not in prediction.paragraph_indices],
        dropped=[
            f"{count:,} {name}" for name, count in zip(DROPPED, prediction.dropped, strict=True) if count
        ],
        heat_maps=list(_heat_maps(explanation)),
        entities=len(explanation.nodes.entities),
        shown_entities=_SHOWN_ENTITIES,
    )
