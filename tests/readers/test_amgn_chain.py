import math
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.data.records import parse_unlabelled
from amgn.explain.walks import steps_along, walk
from amgn.features.batch import collate
from amgn.features.nodes import Nodes
from amgn.readers.amgn import chain
from amgn.readers.amgn.reasoning import Attention
from amgn_kernels import GroupUpdate, HopUpdate
from amgn_train.recipe import load_recipe
from bench.chains import random_walk
from tests import samples


@given(seed=st.integers(0, 999))
def test_the_walk_is_the_likeliest_of_all(seed):
    torch.manual_seed(seed)
    steps, start = list(torch.rand(3, 4, 4) + 0.01), torch.tensor([True, False, True, False])

    def weights(path):
        return [float(step[edge]) for step, edge in zip(steps, pairwise(path), strict=True)]

    best = max(product([0, 2], *[range(4)] * 3), key=lambda path: math.prod(weights(path)))
    assert walk(start, steps) == list(zip(best, [None, *weights(best)], strict=True))


def test_dead_ends_and_empty_steps_are_avoided():
    fork, none, onward = torch.zeros(3, 5, 5)
    fork[0, 1], fork[0, 2], onward[2, 3], onward[2, 4] = 0.75, 0.25, 0.875, 0.125
    start = torch.arange(5) == 0
    assert walk(start, [fork, none, onward]) == [(0, None), (2, 0.25), (3, 0.875)]
    assert random_walk(start, [fork, none, onward]).tolist() == [0, 0, 0, 0.5, 0.5]
    assert walk(start, [none]) == walk(start, []) == []


def test_the_chain_starts_at_the_questions_entity():
    context = [["Louvre", ["It is in Paris."]], ["Paris", ["", "It is old."]]]
    example = parse_unlabelled("id", {"question": "How old is the Louvre's city?", "context": context})
    nodes = Nodes(example, samples.featurizer()(example, [0, 1]))
    assert [entity["text"] for entity in nodes.entities] == ["Louvre", "Paris", "Paris"]
    ee, es, ss = torch.zeros(3, 5, 5)
    ee[0, 1], ee[2, 1], es[1, 3], ss[3, 4] = 0.5, 1, 1, 1
    attention = [Attention(0, *layer) for layer in (("ss", ss), ("ee", ee), ("es", es))]
    assert [
        (s.kind, s.text, s.title, s.sentence)
        for s in steps_along(nodes, walk(chain.starts(nodes), chain.moves(attention)))
    ] == [
        ("entity", "Louvre", "Louvre", 0),
        ("entity", "Paris", "Louvre", 0),
        ("sentence", "It is in Paris.", "Louvre", 0),
        ("sentence", "It is old.", "Paris", 1),
    ]


@pytest.mark.parametrize("simultaneous", [False, True])
@torch.no_grad()
def test_the_reported_attention_is_what_the_fused_updates_used(simultaneous):
    recipe = load_recipe("tiny", [f"reader.simultaneous={simultaneous}"])
    reader, calls, attention = samples.reader(recipe).eval(), [], []
    for module in reader.modules():
        if isinstance(module, GroupUpdate if simultaneous else HopUpdate):
            module.register_forward_hook(lambda module, inputs, out: calls.append((module, inputs[0], out)))
    reader(collate(samples.features()[:3], recipe.graph, samples.CPU), attention)
    assert [layer[:2] for layer in attention] == list(product(range(2), ("ee", "es", "ss")))
    assert len(calls) == (6 if simultaneous else 2)
    for module, nodes, output in calls:
        for update in [module] if simultaneous else module.values():
            nodes = nodes + ((attention.pop(0).weights @ nodes) @ update.proj_weight.T).relu()
        torch.testing.assert_close(output, nodes, rtol=1e-4, atol=1e-4)
