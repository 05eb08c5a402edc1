"""Where a graph's nodes and links go in the page's drawing.

Each paragraph is a panel, with its sentences in a column on the left and their mentions on the right. The
drawing grows downwards only, so that it can be read on a phone.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from amgn.explain.explanation import Explanation, Graph, sentence_labels

_WIDTH, _ROW, _HEADING, _GAP = 400, 29, 28, 8
_LEFT, _RIGHT = (56, 44), (188, 164)  # Each column's x and width. The margins hold the links within a column.
_MARGIN = 40
_LABEL_CELLS, _TITLE_CELLS = 20, 34


class Panel(NamedTuple):
    y: int
    height: int
    label: str
    title: str


class Box(NamedTuple):
    x: int
    width: int
    y: int  # Of its middle.
    left: bool
    label: str
    tip: str
    marks: list[str]  # Of "cited" and "visited".
    steps: list[int]  # Its numbers in the chain, from 1.


class Line(NamedTuple):
    path: str  # As SVG writes it.
    weight: float
    tip: str


class Drawing(NamedTuple):
    width: int
    height: int
    panels: list[Panel]
    boxes: list[Box]
    links: list[Line]
    arrows: list[Line]
    size: int  # How many nodes the whole graph has.


def _shorten(text: str, cells: int) -> str:
    return text if cell_len(text) <= cells else set_cell_size(text, cells - 1).rstrip() + "…"


def _rows(graph: Graph, members: list[int]) -> Iterator[tuple[int, bool, int]]:
    """Each node of a paragraph, whether it is on the left, and its row, which a mention may share."""

    def order(node: int) -> tuple[bool, int, bool, int]:
        kind, quote = graph.nodes[node]
        return kind != "paragraph", quote.sentence, kind != "sentence", quote.start

    row, before = -1, None
    for node in sorted(members, key=order):
        kind = graph.nodes[node][0]
        left = kind in ("sentence", "paragraph")
        row += left or before != "sentence"
        before = kind
        yield node, left, row


def _path(one: Box, other: Box, shift: int = 0) -> str:
    """A curve between two boxes. `shift` moves its ends apart from those of the curves that share them."""
    y1, y2 = one.y + shift, other.y - shift
    if one.left != other.left:
        x1, x2 = (box.x + box.width * box.left for box in (one, other))
        bend = (x1 + x2) // 2
    else:
        x1 = x2 = one.x + one.width * (not one.left)
        reach = min(18 + abs(y2 - y1) // 4, _MARGIN * 4 // 3)
        bend = x1 - reach if one.left else x1 + reach
    return f"M{x1} {y1}C{bend} {y1} {bend} {y2} {x2} {y2}"


def draw(graph: Graph, explanation: Explanation) -> Drawing:
    """Lay a graph out.

    Args:
        graph: The nodes and links to draw, and the chain over them.
        explanation: Gives the sentences' labels, and which of them are cited.

    Returns:
        The shapes, in the units of an SVG that is `width` wide.
    """
    labels, prediction = sentence_labels(explanation.sentences), explanation.prediction
    cited = {(e.paragraph, e.sentence) for e in prediction.evidence}
    walked = [node for walk in graph.walks for node in walk]

    def box(node: int, left: bool, y: int) -> Box:
        kind, quote = graph.nodes[node]
        key = quote.paragraph, quote.sentence
        steps = [number for number, step in enumerate(walked, 1) if step == node]
        marks = {"cited": kind == "sentence" and key in cited, "visited": steps}
        label = {"sentence": labels[key], "paragraph": "¶"}.get(kind) or _shorten(quote.text, _LABEL_CELLS)
        tip = f"{kind}: {quote.text}"
        return Box(*(_LEFT if left else _RIGHT), y, left, label, tip, [m for m in marks if marks[m]], steps)

    # The chain's paragraphs come first and in its order, so that it is read downwards.
    order = [*(graph.nodes[node][1].paragraph for node in walked), *prediction.paragraph_indices]

    def rank(node: int) -> int:
        return order.index(graph.nodes[node][1].paragraph)

    panels, boxes, top = [], dict[int, Box](), 1
    for _, members in groupby(sorted(graph.nodes, key=rank), rank):
        rows = list(_rows(graph, list(members)))
        boxes |= {node: box(node, left, top + _HEADING + _ROW * row + _ROW // 2) for node, left, row in rows}
        title, height = graph.nodes[rows[0][0]][1].title, _HEADING + _ROW * (rows[-1][2] + 1) + _GAP // 2
        panels.append(Panel(top, height, _shorten(title, _TITLE_CELLS), title))
        top += height + _GAP

    def line(i: int, j: int, shift: int = 0) -> Line:
        weight, relation = graph.links[i, j]
        tip = f"{boxes[i].label} → {boxes[j].label}: {relation}, {weight:.2f}"
        return Line(_path(boxes[i], boxes[j], shift), weight, tip)

    taken = [pair for walk in graph.walks for pair in pairwise(walk)]
    # A link that runs both ways is drawn once, the way that has more weight.
    others = {frozenset(pair): pair for pair in sorted(graph.links, key=graph.links.__getitem__)}
    links = [line(i, j) for i, j in others.values() if (i, j) not in taken and (j, i) not in taken]
    arrows = [line(i, j, shift=4) for i, j in taken]
    return Drawing(_WIDTH, top - _GAP + 1, panels, list(boxes.values()), links, arrows, graph.size)
