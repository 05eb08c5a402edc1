import math
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.data.records import parse_labelled, parse_unlabelled
from amgn.explain.page import render
from amgn.explain.terminal import as_text
from amgn.explain.walks import walk
from amgn.features.batch import collate, node_slots
from amgn.features.nodes import Nodes
from amgn.graph import Schema, relation
from amgn.graph.schema import RELATIONS
from amgn.nn.output import ReaderOutput
from amgn.readers.amgn import chain
from amgn.readers.amgn.config import AMGNConfig
from amgn.readers.amgn.reasoning import Attention
from amgn.readers.decoding import decode
from amgn_kernels import unpack_edges
from amgn_train.recipe_loading import load_recipe
from bench.quality.chains import chain_figures
from tests import samples
from tests.pages import Page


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
    assert walk(start, [none]) == walk(start, []) == ([], [])


CITIES = [
    ["Louvre", ["The Louvre is a French museum.", "It is large.", "It stands in Paris, a French city."]],
    ["Paris", ["Paris is a French city.", "Its river is the Seine."]],
    ["Rome", ["Rome is old.", "Its river is the Tiber."]],
]
BRIDGE = "Which river is in the city of the Louvre?"


def explained(question, cited, answer=None, context=CITIES, settings=()):
    """With random attention and these citations. `answer` is a word, `any`, or None for yes."""
    example = parse_unlabelled("id", {"question": question, "context": context})
    recipe = load_recipe("tiny", settings)
    schema, features = Schema(recipe.graph), samples.featurizer(*settings)(example, example.readable())
    nodes, batch = Nodes(example, features, schema.kinds), collate([features], recipe.graph, samples.CPU)
    count, real, attention = len(nodes.kinds), torch.tensor(node_slots(features, batch.slots)), []
    for name, group in schema.groups.items():
        linked = unpack_edges(batch.edges[group.plane], group.bits)[0][:, real[:, None], real]
        alpha = linked * (torch.rand(count, count) + 0.01)
        attention.append(Attention(0, name, alpha / alpha.sum((0, 2), keepdim=True).clamp(min=1e-9)))
    tokens = range(len(features.input_ids))
    peak = torch.rand(len(tokens))
    if isinstance(answer, str):
        peak = 20.0 * torch.tensor(
            [features.token_paragraph[t] >= 0 and nodes.span(t, t)["text"] == answer for t in tokens]
        )
    support = torch.tensor([cited.get(key, 0.01) for key in nodes.sentence_keys()]).logit()
    output = ReaderOutput(peak, peak, 9 * torch.eye(3)[int(answer is None)], support)
    prediction = decode(nodes, output, AMGNConfig(support_threshold=0.05))
    return chain.explain(nodes, schema, prediction, support, lambda: attention).with_chain()


def outline(shown):
    return [(step.text, step.relation) for step in shown.prediction.chain]


def test_a_bridge_runs_from_the_questions_entity_through_the_linking_mention_to_the_answer():
    shown = explained(BRIDGE, {(0, 2): 0.9, (1, 0): 0.8, (1, 1): 0.9}, "Seine")
    assert [text for text, _ in outline(shown)] == [
        "Louvre",
        "It stands in Paris, a French city.",
        "Paris",  # "French" links the two as well, but names neither.
        "Paris is a French city.",
        "Its river is the Seine.",
        "Seine",
    ]
    assert outline(shown)[1][1] == "belongs_to + same_paragraph"
    assert "French museum" not in as_text(shown.prediction)


@pytest.mark.parametrize(
    ("question", "answer"), [("Is Rome older, or Paris?", "old"), ("Do Rome and Paris have rivers?", None)]
)
def test_a_comparison_has_a_walk_for_each_side_in_the_questions_order(question, answer):
    shown = explained(question, {(1, 0): 0.9, (2, 0): 0.9}, answer)
    assert [(step.text, step.weight is None) for step in shown.prediction.chain] == [
        ("Rome", True),
        ("Rome is old.", False),
        ("Paris", True),
        ("Paris is a French city.", False),
        *([("old", False)] if answer else []),
    ]


def test_a_comparison_is_known_without_titles():
    context = [["notes", ["The Tiber is in Europe."]], ["notes", ["The Seine is in Europe."]]]
    shown = explained("Is the Seine or the Tiber long?", {(0, 0): 0.9, (1, 0): 0.9}, None, context)
    assert [step.text for step in shown.prediction.chain if step.kind == "entity"] == ["Seine", "Tiber"]


@pytest.mark.parametrize(
    ("river", "probability", "paragraphs"), [("large", 0.9, [0, 2]), ("large", 0.1, [2]), ("long", 0.9, [2])]
)
def test_an_unlinked_citation_has_its_own_walk_unless_it_is_padding(river, probability, paragraphs):
    shown = explained(f"Which {river} river is in Rome?", {(0, 1): probability, (2, 1): 0.9}, "Tiber")
    assert len(shown.prediction.evidence) == 2
    assert [step.paragraph for step in shown.prediction.chain if step.weight is None] == paragraphs


def test_a_shared_heading_joins_nothing():
    context = [["Guide: Falcon", ["It is fast."]], ["Guide: Heron", ["It is slow."]]]
    shown = explained("Which is slow, not fast?", {(0, 0): 0.9, (1, 0): 0.9}, "slow", context)
    assert [(step.text, step.relation) for step in shown.prediction.chain] == [
        ("It is fast.", None),
        ("It is slow.", None),
        ("slow", None),
    ]


def test_a_plugins_relation_can_be_the_bridge(monkeypatch):
    def twins(nodes):
        names = [entity.text for entity in nodes["entity"]]
        return [[(a, b) == ("Lutetia", "Paris") for b in names] for a in names]

    monkeypatch.setitem(RELATIONS._added, "twins", relation("entity", "entity")(twins))
    context = [["Louvre", ["The Louvre is in Lutetia."]], ["Rivers", ["Paris has the Seine."]]]
    shown = explained(BRIDGE, {(0, 0): 0.9}, "Seine", context, ["graph.groups.alias=twins"])
    assert outline(shown)[2:4] == [("Lutetia", "belongs_to"), ("Paris", "twins")]
    assert "twins" in Page(render(shown)).texts("small", "relation")


@pytest.mark.parametrize("settings", [["graph.plus=false"], samples.WIDE_SCHEMA], ids=["paper", "wide"])
@given(context=samples.messy_context, seed=st.integers(0, 999), answer=st.sampled_from([None, any]))
def test_every_step_is_cited_and_every_link_is_the_graphs_with_its_attention(settings, context, seed, answer):
    torch.manual_seed(seed)
    cited = {key: float(torch.rand(())) ** 3 for key in product(range(8), range(4))}
    shown = explained("Is the Tiber in Rome?", cited, answer, [*context, *CITIES], settings)
    nodes, prediction, steps = shown.nodes, shown.prediction, list(shown.prediction.chain)
    evidence = {(e.paragraph, e.sentence) for e in prediction.evidence}
    sentences = [(s.paragraph, s.sentence) for s in steps if s.kind == "sentence"]
    assert 1 <= len(sentences) == len(set(sentences)) <= 4 and set(sentences) <= evidence
    if source := prediction.source:
        assert (source.paragraph, source.sentence) in sentences
        last = steps.pop()
        assert (last.kind, last.text, last.weight) == ("answer", source.text, prediction.confidence)
    for step in steps:
        if step.weight is not None:
            assert (step.paragraph, step.sentence) in evidence and step.start >= len(step.title)

    def node(step):
        places = zip(nodes.kinds, nodes.places, strict=True)
        return [(k, p and (p["paragraph"], p["start"])) for k, p in places].index(
            (step.kind, (step.paragraph, step.start))
        )

    def weights(relation):
        (layer,) = (a for a in shown.attention if relation in shown.schema.groups[a.group].relations)
        return layer.weights * (
            layer.by_relation[shown.schema.groups[layer.group].relations.index(relation)] > 0
        )

    for before, step in pairwise(steps):
        if step.weight is not None:
            first, *others = map(weights, step.relation.split(" + "))
            ways = (
                first[node(before)] * others[0][:, node(step)]
                if others
                else first[node(before), [node(step)]]
            )
            assert len(others) <= 1 and pytest.approx(step.weight) in ways[ways > 0].tolist()
    page = Page(render(shown))
    assert len(page.texts("path", "arrow")) == sum(step.weight is not None for step in steps)
    assert sorted(map(int, page.texts("text", "number"))) == list(range(1, len(steps) + 1))


@pytest.mark.parametrize(("fact", "expected"), [(2, 1.0), (0, 0.0)])
def test_the_benchmark_counts_the_chains_sentences_and_not_those_that_it_passes(fact, expected):
    facts = [["Louvre", fact], ["Paris", 1]]
    record = {
        "question": BRIDGE,
        "context": CITIES,
        "answer": "Seine",
        "supporting_facts": facts,
        "type": "bridge",
    }
    figures = chain_figures(parse_labelled("id", record), explained(BRIDGE, {(0, 2): 0.9}, "Seine"))
    assert figures["bridge: chain has gold"] == figures["bridge: so at even weights"] == expected
    assert figures["bridge: one walk"] == 1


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
