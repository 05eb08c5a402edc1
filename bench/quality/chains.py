"""How well AMGN's chain explains an answer, beside the citations that it is built from."""

from collections.abc import Iterable
from itertools import pairwise

import torch

from amgn.data.example import Example
from amgn.prediction import Quote
from amgn.readers.amgn.chain import GraphExplanation
from amgn.readers.amgn.search import find_walks, first_hop_links


def _covers(example: Example, sentences: Iterable[Quote]) -> bool:
    """Whether the sentences have a gold fact of every gold paragraph."""
    assert example.labels
    facts = example.labels.facts
    return example.is_covered_by(
        s.paragraph for s in sentences if example.paragraphs[s.paragraph].cite(s.sentence) in facts
    )


def _crossings(example: Example, explanation: GraphExplanation) -> dict[str, float]:
    """A node's mean attention across to another paragraph's facts, and across to or from a distractor.

    It is over the first hop's nodes that have such links, and could also attend within their own paragraph.
    """
    assert example.labels
    nodes, facts = explanation.nodes, example.labels.facts
    places = [*nodes.entities, *nodes.sentences]
    homes = torch.tensor([place["paragraph"] for place in places])
    cited = torch.tensor([example.paragraphs[p["paragraph"]].cite(p["sentence"]) in facts for p in places])
    needed, across = torch.isin(homes, torch.tensor(example.gold())), homes[:, None] != homes
    weights = torch.stack([layer.weights for layer in explanation.attention if layer.hop == 0])
    weights, figures = weights[:, : len(places), : len(places)], {}
    for name, wanted in {"gold": cited[:, None] & cited, "stray": ~(needed[:, None] & needed)}.items():
        shares = (weights * (across & wanted)).sum(-1)
        if (counted := (shares > 0) & ((weights * ~across).sum(-1) > 0)).any():
            figures[f"attention on {name} links"] = float(shares[counted].mean())
    return figures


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
        for n in walk.steps
        if nodes.kinds[n] == "sentence"
    )
    walks = 1 + sum(step.weight is None for step in chain[1:])
    figures = {
        "chain has gold": _covers(example, (step for step in chain if step.kind == "sentence")),
        "so at even weights": _covers(example, evenly),
        "evidence has gold": _covers(example, prediction.evidence),
        "starts at an entity": chain[0].kind == "entity",
        "one walk": walks == 1,
        "two walks": walks == 2,
    }
    crossing = [
        b.weight for a, b in pairwise(chain) if b.relation and b.weight and a.paragraph != b.paragraph
    ]
    if crossing:
        figures["crossing under 0.1"] = min(crossing) < 0.1
    kind, crossings = example.labels.type or "all", _crossings(example, explanation)
    return {f"{kind}: {name}": float(figure) for name, figure in (figures | crossings).items()}
