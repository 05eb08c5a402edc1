"""How well AMGN's chain explains an answer, beside the citations that it is built from."""

from collections.abc import Iterable
from itertools import pairwise

from amgn.data.example import Example
from amgn.features.nodes import Nodes
from amgn.prediction import Quote
from amgn.readers.amgn.chain import GraphExplanation
from amgn.readers.amgn.links import Links, first_hop_links
from amgn.readers.amgn.search import find_walks


def _covers(example: Example, sentences: Iterable[Quote]) -> bool:
    """Whether the sentences have a gold fact of every gold paragraph."""
    assert example.labels
    facts = example.labels.facts
    return example.is_covered_by(
        s.paragraph for s in sentences if example.paragraphs[s.paragraph].cite(s.sentence) in facts
    )


def _crossings(example: Example, nodes: Nodes, links: Links) -> dict[str, float]:
    """The most attention on a link between two gold paragraphs' facts, and on one to or from a distractor."""
    assert example.labels
    gold, facts = set(example.gold()), example.labels.facts
    weights: dict[str, float] = {}
    for pair, link in links.items():
        ends = [place for node in pair if (place := nodes.places[node])]
        if len(paragraphs := {place["paragraph"] for place in ends}) < 2:
            continue
        cited = all(example.paragraphs[end["paragraph"]].cite(end["sentence"]) in facts for end in ends)
        if cited or not paragraphs <= gold:
            name = "heaviest gold link" if cited else "heaviest stray link"
            weights[name] = max(weights.get(name, 0.0), link.weight)
    return weights


def chain_figures(example: Example, explanation: GraphExplanation) -> dict[str, float]:
    """One question's figures, named by its type in the labels. The prediction must have its chain."""
    assert example.labels
    nodes, prediction = explanation.nodes, explanation.prediction
    chain = prediction.chain
    links = first_hop_links(explanation.schema, explanation.attention)
    even = {pair: link._replace(weight=1.0) for pair, link in links.items()}
    evenly = (
        Quote(**nodes.places[n] or {})
        for walk in find_walks(nodes, even, prediction)
        for n in walk.nodes
        if nodes.kinds[n] == "sentence" and n not in walk.passed
    )
    walks = 1 + sum(step.weight is None for step in chain[1:])
    figures = {
        "chain has gold": _covers(example, (step for step in chain if step.kind == "sentence")),
        "so at even weights": _covers(example, evenly),
        "evidence has gold": _covers(example, prediction.evidence),
        "starts at an entity": chain[0].kind == "entity",
        "one walk": walks == 1,
        "two walks": walks == 2,
        "passes an opening": any(step.via for step in chain),
    }
    passed = (part for step in chain for part in (step.via, step) if part)
    crossing = [
        b.weight for a, b in pairwise(passed) if b.relation and b.weight and a.paragraph != b.paragraph
    ]
    if crossing:
        figures["crossing under 0.1"] = min(crossing) < 0.1
    kind, crossings = example.labels.type or "all", _crossings(example, nodes, links)
    return {f"{kind}: {name}": float(figure) for name, figure in (figures | crossings).items()}
