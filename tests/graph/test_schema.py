"""Schemas other than the paper's: their links, their settings, and the model that runs on them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.config import GraphConfig
from amgn.data.example import Selection
from amgn.data.records import parse_unlabelled
from amgn.errors import UserError
from amgn.explain.page import render
from amgn.features.batch import collate
from amgn.features.nodes import Nodes
from amgn.graph import Schema
from amgn.graph.schema import RELATIONS
from amgn_kernels.backends import cpp
from amgn_train.recipe_loading import load_recipe
from tests import samples
from tests.pages import Page

WIDE = samples.WIDE_SCHEMA
BUILT_IN = RELATIONS.names()


def links_by_name(question, context):
    """Each relation's (receiver, sender) pairs, as the reader's batch has them."""
    graph, example = (
        load_recipe("tiny", WIDE).graph,
        parse_unlabelled("", {"question": question, "context": context}),
    )
    schema, row = Schema(graph), samples.featurizer(*WIDE)(example, range(len(context)))
    names = [place["text"] if place else "?" for place in Nodes(example, row, schema.kinds).places]
    edges = collate([row], graph, samples.CPU).edges[:, 0].numpy()
    return {
        name: {(names[i], names[j]) for i, j in np.argwhere(edges[plane] >> bit & 1)}
        for plane, relations in enumerate(schema.planes)
        for bit, name in enumerate(relations)
    }


def both_ways(*pairs):
    return {*pairs, *(pair[::-1] for pair in pairs)}


def test_dates_and_numbers_are_ordered_across_paragraphs():
    links = links_by_name(
        "Which?",
        [
            ["Apollo 11", ["In 1920, 5 May 1920 and 1850 it had 2.5 million or -4."]],
            ["Oslo", ["On May 7, 1920 it had 1,300 and 2,500,000."]],
        ],
    )
    assert links["earlier"] == {("5 May 1920", "May 7, 1920"), ("1850", "May 7, 1920")}
    assert links["smaller"] == {("1,300", "2.5"), ("-4", "1,300"), ("-4", "2,500,000")}
    for forward, backward in (("earlier", "later"), ("smaller", "larger")):
        assert links[backward] == {pair[::-1] for pair in links[forward]}


def test_paragraph_and_question_nodes():
    first, second, third = "It is in Paris.", "Pei built it.", "It is old."
    links = links_by_name("Where did Pei work?", [["Louvre (museum)", [first, second]], ["Paris", [third]]])
    louvre = "Louvre (museum)"
    assert links["in_paragraph"] == both_ways((first, louvre), (second, louvre), (third, "Paris"))
    assert links["names_title"] == both_ways((first, "Paris"))
    assert links["other_paragraph"] == both_ways((louvre, "Paris"))
    assert links["question_paragraph"] == both_ways((louvre, "?"), ("Paris", "?"))
    assert links["in_question"] == both_ways(("Pei", "?"))
    assert links["title_entity"] == both_ways(("Louvre", "Paris"), ("Louvre", "Pei"))


@given(st.lists(st.lists(st.sampled_from(BUILT_IN), min_size=1, max_size=8, unique=True), max_size=6))
def test_any_groups_find_their_own_links_in_their_plane(groups):
    settings = [f"graph.groups.g{n}={','.join(names)}" for n, names in enumerate(groups)]
    schema = Schema(load_recipe("tiny", ["graph.plus=false", *settings]).graph)
    assert all(len(plane) <= 8 for plane in schema.planes)
    for n, names in enumerate(groups):
        group = schema.groups[f"g{n}"]
        assert [schema.planes[group.plane][bit] for bit in group.bits] == names


def test_a_batch_is_padded_to_its_own_nodes():
    rows = samples.features()[:2]
    batch = collate(rows, load_recipe("tiny").graph, samples.CPU)
    total = max(len(row.entity_start) for row in rows) + max(len(row.sentence_start) for row in rows)
    assert batch.edges.shape == (1, 2, total, total) and total < 40


def test_new_groups_run_by_default_and_directed_ones_get_their_own_projections(capsys):
    reader = load_recipe("tiny", WIDE[:3]).reader
    assert (reader.update_order, reader.per_relation) == (
        ("ee", "es", "ss", "order", "up", "top"),
        ("order",),
    )
    assert load_recipe("tiny", [WIDE[0], "reader.per_relation="]).reader.per_relation == ()
    assert load_recipe("tiny", ["graph.groups.order=null"]) == load_recipe("tiny")
    assert not capsys.readouterr().err
    load_recipe("tiny", [WIDE[0], "reader.update_order=ee"])
    assert "reader.update_order leaves it out" in capsys.readouterr().err
    load_recipe("tiny", [WIDE[0], "reader.kind=dfgn"])
    assert "no effect on the reader dfgn" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("graph.groups.mine=rhymes", "the relation 'rhymes' is not installed"),
        ("graph.groups.mine=os:system", "graph.groups.mine.0"),
        ("graph.groups.mine=", "1 to 8 different relations"),
        (f"graph.groups.mine={','.join(BUILT_IN[-9:])}", "1 to 8 different relations"),
        ("graph.groups.values=earlier", "cannot be called 'values'"),
        ("graph.groups=earlier", "graph.groups"),
        ("reader.per_relation=order", "per_relation names 'order'"),
        ("reader.update_order=", "at least 1"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(setting, cause):
    with pytest.raises(UserError, match=cause):
        load_recipe("tiny", [setting])


def test_a_schema_whose_weights_would_fill_the_memory_is_refused():
    groups = [f"graph.groups.g{n}=earlier,later,smaller,larger" for n in range(60)]
    with pytest.raises(UserError, match="at most 500,000,000 weights"):
        load_recipe("tiny", [*groups, "reader.node_dim=2048"])


def test_the_defaults_are_the_papers():
    assert Schema(GraphConfig(plus=True)).describe()["groups"] == {
        "ee": ["same_sentence", "same_mention", "question_entity"],
        "es": ["belongs_to", "mentioned_in"],
        "ss": ["same_paragraph", "shared_mention"],
    }


@pytest.fixture
def wide():
    reader = samples.reader(load_recipe("tiny", WIDE)).eval()
    torch.nn.init.normal_(reader.flow_back.weight, std=0.1)
    return reader, samples.features(*WIDE)


def test_a_wide_schema_ignores_padding_and_trains_every_weight(wide):
    reader, rows = wide
    together = reader.loss(reader(batch := reader.collate(rows, samples.CPU)), batch)
    for row, expected in zip(rows[:6], together, strict=False):
        reader.zero_grad()
        loss = reader.loss(reader(batch := reader.collate([row], samples.CPU)), batch)[0]
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)
        loss.backward()
        assert [
            n for n, p in reader.named_parameters() if p.grad is None or not p.grad.isfinite().all()
        ] == []


def test_a_wide_schema_runs_on_the_fused_ops(wide, monkeypatch):
    (reader, rows), calls = wide, []
    real = cpp.call
    monkeypatch.setattr(cpp, "call", lambda op, *rest: calls.append(op) or real(op, *rest))
    reader(reader.collate(rows[:2], samples.CPU))
    # The order's own projections, then one call for each of the three planes.
    assert calls == ["amgn_attention_forward", *["amgn_hop_forward"] * 3] * 2


@torch.no_grad()
def test_with_flow_back_an_entitys_final_state_reaches_its_own_tokens(wide):
    reader, rows = wide
    seen, batch = [], reader.collate(rows[:1], samples.CPU)
    reader.cascade.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    reader(batch)
    reader.reasoning.register_forward_hook(lambda *hook: hook[2].index_fill(1, torch.tensor(1), 3.0))
    reader(batch)
    changed = (seen[0] != seen[1]).any(1).nonzero()[:, 0].tolist()
    assert changed == list(range(rows[0].entity_start[1], rows[0].entity_end[1]))


@given(context=samples.messy_context)
def test_the_chain_and_the_maps_follow_the_schema(wide_answerer, context):
    example = parse_unlabelled("id", {"question": "Rome in 1889?", "context": context})
    shown = wide_answerer([example], [Selection(example.readable())], 1)[0].with_chain()
    page, chain = Page(render(shown)), shown.prediction.chain
    links = [step for step in chain if step.relation]
    assert any(": in_paragraph, " in tip for tip in page.texts("path"))
    assert page.texts("small", "relation") == [link.relation for link in links]
    walked = [a["title"] for _, a, _ in page.elements if a.get("class") == "walked"]
    samples.assert_cells_are_the_chains(walked, chain)
    for step in chain:
        assert example.paragraphs[step.paragraph].layout()[0].startswith(step.text, step.start)
    captions = page.texts("figcaption")
    assert "TOP: question nodes attend to paragraphs (question_paragraph)" in captions
    assert sum("(later)" in caption for caption in captions) == 2


@pytest.fixture(scope="module")
def wide_answerer():
    return samples.reader(load_recipe("tiny", WIDE)).eval().answerer(samples.tokenizer().backend_tokenizer)
