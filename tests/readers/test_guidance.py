"""The loss on AMGN's attention."""

import math
from dataclasses import replace

import pytest
import torch

from amgn.data.example import Example, Labels, Paragraph
from amgn.errors import UserError
from amgn.readers.amgn.chain_loss import chain_loss
from amgn_train.recipe_loading import load_recipe
from tests import samples

GUIDED = [*samples.WIDE_SCHEMA, "reader.chain_weight=0.5", "reader.dropout=0"]
PARAGRAPHS = (
    Paragraph("a", ("it is on the river.", "it is old.")),
    Paragraph("b", ("it ends at sea.",)),
    Paragraph("c", ("it is a tower.",)),
)
EXAMPLE = Example("0", "where?", PARAGRAPHS, Labels("sea", (("a", 0), ("b", 0))))


def _loss(example, rows):
    """With these weights among the four sentences, which are all linked."""
    reader = samples.reader(load_recipe("tiny"))
    batch = reader.collate([samples.featurizer()(example, [0, 1, 2])], samples.CPU)
    at, count = batch.slots["sentence"], batch.spans.shape[1]
    weights, linked = torch.zeros(1, count, count), torch.zeros(1, count, count, dtype=torch.bool)
    weights[0, at, at], linked[0, at, at] = torch.tensor(rows), ~torch.eye(4, dtype=torch.bool)
    return chain_loss([(weights, linked)], batch).item()


def test_it_is_the_nll_of_the_gold_links_and_of_keeping_off_the_stray_ones():
    rows = [[0, 0.25, 0.5, 0.25], [0.6, 0, 0.2, 0.2], [0.125, 0.875, 0, 0], [1.0, 0, 0, 0]]
    # The last sentence has only stray links, so it has no choice to learn.
    assert _loss(EXAMPLE, rows) == pytest.approx(
        -(math.log(0.5) + math.log(0.125)) / 2 - math.log(0.8), abs=1e-4
    )
    assert _loss(replace(EXAMPLE, labels=Labels("sea", ())), rows) == 0


def test_a_question_has_the_same_loss_in_any_batch_and_training_lowers_it():
    reader, rows = samples.reader(load_recipe("tiny", GUIDED)).eval(), samples.features(*GUIDED)[:4]
    # As ZeRO-3 does.
    reader.reasoning.register_forward_pre_hook(
        lambda _, args: tuple(a[:] if type(a) is list else a for a in args)
    )
    batch = reader.collate(rows, samples.CPU)
    before = reader(batch)
    alone = [reader(reader.collate([row], samples.CPU)).chain_loss.item() for row in rows]
    assert before.chain_loss.tolist() == pytest.approx(alone, abs=1e-4) and max(alone) > 0
    added = reader.loss(before, batch) - reader.loss(before.logits, batch)
    torch.testing.assert_close(added, 0.5 * before.chain_loss)
    optimizer = torch.optim.Adam(reader.reasoning.parameters(), 0.02)
    for _ in range(8):
        optimizer.zero_grad()
        reader(batch).chain_loss.sum().backward()
        optimizer.step()
    assert reader(batch).chain_loss.sum() < before.chain_loss.sum() / 2


def test_it_needs_a_graph():
    with pytest.raises(UserError, match="chain_weight needs a graph"):
        load_recipe("tiny", ["reader.chain_weight=1", "reader.hops=0"])
