from dataclasses import replace
from itertools import combinations

import pytest
import torch
from torch.nn import functional as F

from amgn.data.records import parse_labelled
from amgn.features.featurize import Featurizer
from amgn.features.nodes import Nodes
from amgn.readers.dfgn.data import breadth_first, strongest_path
from amgn.readers.dfgn.fusion import FusionBlock, Layout, pool_entities
from amgn_kernels.backends import cpp
from amgn_train.recipe_loading import load_recipe
from tests import samples

CONTEXT = [
    ["Louvre", ["It is in Paris.", " Pei met Dumas."]],
    ["Seine", ["It is long.", " It crosses Paris."]],
]


def prepared(question, *settings):
    record = {"question": question, "context": CONTEXT, "answer": "Seine", "supporting_facts": [["Seine", 1]]}
    example, reader = (
        parse_labelled("id", record),
        samples.reader(load_recipe("tiny", ["reader.kind=dfgn", *settings])),
    )
    row = reader.row(Featurizer(samples.tokenizer().backend_tokenizer, 256, reader.graph), example, [0, 1])
    return reader.eval(), Nodes(example, row), reader.collate([row], samples.CPU)


def test_the_entity_graph_and_the_masks_labels():
    _, nodes, batch = prepared("Which river did Pei see?")
    assert [entity["text"] for entity in nodes.entities] == [
        "Louvre",
        "Paris",
        "Pei",
        "Dumas",
        "Seine",
        "Paris",
    ]
    edges = batch.edges[0]
    by_sentence, by_name, by_title = {(0, 1), (2, 3)}, {(1, 5)}, {(0, 2), (0, 3), (4, 5)}
    assert {pair for pair in combinations(range(6), 2) if edges[pair]} == by_sentence | by_name | by_title
    assert torch.equal(edges, edges.T) and edges.max() == 1 and not edges.diagonal().any()
    masks = breadth_first(batch.asked, batch.edges, 3)[0]
    assert [mask.nonzero()[:, 0].tolist() for mask in masks] == [[2], [0, 3], [0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("question", "wanted"), [("Which river did Pei see?", [[2], [0, 3]]), ("What?", None)]
)
def test_the_masks_are_supervised_only_from_a_named_entity(question, wanted):
    (reader, _, batch), (without, _, _) = prepared(question), prepared(question, "reader.mask_weight=0")
    output, expected = reader(batch), torch.tensor(0.0)
    if wanted:
        labels = torch.stack([F.one_hot(torch.tensor(hop), 6).sum(0) for hop in wanted])
        expected = F.binary_cross_entropy_with_logits(output[1][0, :, :6], labels.float())
    torch.testing.assert_close((reader.loss(output, batch) - without.loss(output, batch))[0], expected)


def test_the_chain_does_not_lead_back_to_the_question():
    _, nodes, _ = prepared("Which river is near the Louvre?")
    flows = torch.zeros(2, 80, 80)
    flows[0, 0, 1], flows[1, 1, 0], flows[1, 1, 5] = 0.5, 0.75, 0.25
    assert strongest_path(nodes, flows) == [(0, None), (1, 0.5), (5, 0.25)]


def test_entities_are_the_mean_and_maximum_of_their_tokens():
    context, mentions = (
        torch.tensor([[[-1.0], [-3], [9], [4]]]),
        torch.tensor([[[1, 1, 0, 0], [0, 0, 0, 1], [0] * 4]]),
    )
    assert pool_entities(context, mentions.bool()).tolist() == [[[-2, -1], [4, 4], [0, 0]]]


@torch.no_grad()
def test_a_block_follows_the_papers_equations():
    """Entity 0 is linked to 1 and 2. Each is one token, and the last token is in none."""
    torch.manual_seed(0)
    block, context, question = FusionBlock(4, 0.0, last=False), torch.randn(1, 4, 4), torch.randn(1, 2, 4)
    neighbours, edges = {0: [1, 2], 1: [0], 2: [0]}, torch.tensor([[[0, 1, 1], [1, 0, 0], [1, 0, 0]]]).byte()
    layout = Layout(torch.ones(1, 4).bool(), torch.ones(1, 2).bool(), torch.eye(3, 4).bool()[None], edges)

    entities = context[0, :3].repeat(1, 2)
    mask = (entities @ block.relevance(question[0].mean(0)) / 2).sigmoid()
    updated, flow = torch.zeros(3, 2, 2), torch.zeros(3, 3)
    for head in range(2):
        h = (mask[:, None] * entities) @ block.attention.value_weight[0, head].T
        receive, send = block.attention.score_weight[:, head, 0]
        for i, targets in neighbours.items():
            shares = F.leaky_relu(h[i] @ send + h[targets] @ receive, 0.2).softmax(0)  # Of what i sends.
            updated[targets, head] += shares[:, None] * h[i]
            flow[i, targets] += mask[i] * shares / 2
    updated = updated.flatten(1).relu()[None]
    tokens = block.normalize(block.mix(torch.cat([context, F.pad(updated, (0, 0, 0, 1))], -1), layout.tokens))
    asked, _ = block.update_question(question, layout.question, updated, torch.ones(1, 3).bool())

    flows = []
    found = block(context, question, layout, flows)
    torch.testing.assert_close(
        (*found[:2], found[2][0].sigmoid(), flows[0]()[0]), (tokens, asked, mask, flow)
    )


def test_the_output_does_not_depend_on_the_empty_entity_slots():
    reader, nodes, batch = prepared("Which river did Pei see?")
    bare = replace(nodes.features, entity_start=[], entity_end=[], edge_cells=[], edge_bits=[], asked=[])
    alone, padded = (reader.collate([bare, *others], samples.CPU) for others in ([], [nodes.features]))
    assert (alone.edges.shape[1], padded.edges.shape[1]) == (1, batch.edges.shape[1])
    torch.testing.assert_close([x[0] for x in reader(padded)[0]], [x[0] for x in reader(alone)[0]])


def test_each_hop_runs_on_the_fused_op(monkeypatch):
    calls, real = [], cpp.call
    monkeypatch.setattr(cpp, "call", lambda name, *rest: calls.append(name) or real(name, *rest))
    reader, _, batch = prepared("Where?")
    reader.loss(reader(batch), batch).sum().backward()
    assert calls == ["amgn_attention_forward"] * 2 + ["amgn_attention_backward"] * 2
