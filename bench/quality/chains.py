"""How often AMGN's chain ends on a gold fact, beside walks that have learnt nothing."""

from collections.abc import Sequence

import torch

from amgn.data.example import Example
from amgn.explain.walks import walk
from amgn.readers.amgn import chain


def random_walk(start: torch.Tensor, steps: Sequence[torch.Tensor]) -> torch.Tensor:
    """(N,): the exact probabilities of ending at each node, with every neighbour as likely as another.

    Like the chain, it keeps out of dead ends: it counts only the walks that finish.
    """
    probs = start.double()
    for weights in steps:
        if (moved := probs @ _even(weights)).any():
            probs = moved
    return probs / probs.sum().clamp(min=1e-300)


def _even(weights: torch.Tensor) -> torch.Tensor:
    linked = (weights > 0).double()
    return linked / linked.sum(1, keepdim=True).clamp(min=1)


def chain_figures(example: Example, explanation: chain.GraphExplanation) -> dict[str, float]:
    """Whether each kind of walk ends on a gold supporting fact. Having no chain is a miss."""
    assert example.labels
    nodes = explanation.nodes
    facts = (example.paragraphs[s["paragraph"]].cite(s["sentence"]) for s in nodes.sentences)
    gold = torch.zeros(len(nodes.kinds), dtype=torch.bool)
    gold[nodes.blocks["sentence"]] = torch.tensor([fact in example.labels.facts for fact in facts])
    start = chain.starts(nodes)
    steps = chain.moves(nodes, chain.chain_layers(explanation.schema, explanation.attention))
    (traced, _), (even, _) = walk(start, steps), walk(start, list(map(_even, steps)))
    figures = {
        "chain ends on gold": float(bool(traced) and gold[traced[-1][0]]),
        "likeliest walk at even weights": float(bool(even) and gold[even[-1][0]]),
        "random walk": float(random_walk(start, steps)[gold].sum()),
    }
    return figures | {"chain less random walk": figures["chain ends on gold"] - figures["random walk"]}
