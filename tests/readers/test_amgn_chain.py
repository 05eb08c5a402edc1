import math
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.config import GraphConfig
from amgn.data.records import parse_unlabelled
from amgn.explain.walks import steps_along, walk
from amgn.features.batch import collate
from amgn.features.nodes import Nodes
from amgn.graph import Schema
from amgn.readers.amgn import chain
from amgn.readers.amgn.reasoning import Attention
from amgn_train.recipe import load_recipe
from bench.quality.chains import random_walk
from tests import samples


@given(seed=st.integers(0, 999))
def test_the_walk_is_the_likeliest_of_all(seed):
    torch.manual_seed(seed)
    steps, start = list(torch.rand(3, 4, 4) + 0.01), torch.tensor([True, False, True, False])

    def weights(path):
        return [float(step[edge]) for step, edge in zip(steps, pairwise(path), strict=True)]

    best = max(product([0, 2], *[range(4)] * 3), key=lambda path: math.prod(weights(path)))
    assert walk(start, steps) == (list(zip(best, [None, *weights(best)], strict=True)), [0, 1, 2])


def test_dead_ends_and_empty_steps_are_avoided():
    fork, none, onward = torch.zeros(3, 5, 5)
    fork[0, 1], fork[0, 2], onward[2, 3], onward[2, 4] = 0.75, 0.25, 0.875, 0.125
    start = torch.arange(5) == 0
    assert walk(start, [fork, none, onward]) == ([(0, None), (2, 0.25), (3, 0.875)], [0, 2])
    assert random_walk(start, [fork, none, onward]).tolist() == [0, 0, 0, 0.5, 0.5]
    assert walk(start, [none]) == walk(start, []) == ([], [])


def test_the_chain_starts_at_the_questions_entity():
    context = [["Louvre", ["It is in Paris."]], ["Paris", ["", "It is old."]]]
    example = parse_unlabelled("id", {"question": "How old is the Louvre's city?", "context": context})
    nodes = Nodes(example, samples.featurizer()(example, [0, 1]))
    assert [entity["text"] for entity in nodes.entities] == ["Louvre", "Paris", "Paris"]
    ee, es, ss = torch.zeros(3, 5, 5)
    ee[0, 1], ee[2, 1], es[1, 3], ss[3, 4] = 0.5, 1, 1, 1
    attention = [Attention(0, group, alpha[None]) for group, alpha in (("ss", ss), ("ee", ee), ("es", es))]
    moves = chain.moves(nodes, chain.chain_layers(Schema(GraphConfig()), attention))
    assert [
        (s.kind, s.text, s.title, s.sentence) for s in steps_along(nodes, walk(chain.starts(nodes), moves)[0])
    ] == [
        ("entity", "Louvre", "Louvre", 0),
        ("entity", "Paris", "Louvre", 0),
        ("sentence", "It is in Paris.", "Louvre", 0),
        ("sentence", "It is old.", "Paris", 1),
    ]


@pytest.mark.parametrize("simultaneous", [False, True])
@pytest.mark.parametrize("schema", [[], samples.WIDE_SCHEMA], ids=["paper", "wide"])
@torch.no_grad()
def test_the_reported_attention_is_what_the_fused_updates_used(simultaneous, schema):
    recipe = load_recipe("tiny", [*schema, f"reader.simultaneous={simultaneous}"])
    reader, calls, trace = samples.reader(recipe).eval(), [], []
    for hop in reader.reasoning.hops:
        hop.updates.register_forward_hook(lambda module, inputs, out: calls.append((module, inputs[0], out)))
    batch = collate(samples.features(*schema), recipe.graph, samples.CPU)
    reader(batch, trace)
    attention = reader.reasoning.attention(trace, batch.edges)
    assert [layer[:2] for layer in attention] == list(product(range(2), recipe.reader.update_order))
    assert len(calls) == 2 and all(layer.weights.any() for layer in attention)
    for updates, first, output in calls:
        nodes = first
        for group in recipe.reader.update_order:
            messages = attention.pop(0).by_relation @ (first if simultaneous else nodes)[:, None]
            nodes = nodes + (messages @ updates[group].proj_weight.mT).sum(1).relu()
        torch.testing.assert_close(output, nodes, rtol=1e-4, atol=1e-4)
