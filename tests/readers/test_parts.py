"""What training relies on in every part of every reader."""

import pytest
import torch

from amgn.readers import READERS, reader_type
from amgn_train.recipe_loading import load_recipe
from tests.train.stages import reader_stage


@pytest.fixture(
    scope="module", params=[(kind, part) for kind in READERS for part in reader_type(kind).parts], ids="".join
)
def stage(request):
    kind, part = request.param
    return reader_stage(load_recipe("tiny", [f"reader.kind={kind}"]), part)


def losses(stage, indices):
    batch = stage.load(indices)
    return stage.model.loss(stage.model(batch), batch)


def test_a_rows_loss_does_not_depend_on_padding_or_companions(stage):
    alone = torch.cat([losses(stage, [index]) for index in range(13)])
    torch.testing.assert_close(losses(stage, range(13)), alone, rtol=1e-4, atol=1e-5)


def test_any_one_row_gives_every_parameter_a_gradient(stage):
    """ZeRO needs that on every rank."""
    for index in range(13):
        stage.model.zero_grad()
        losses(stage, [index]).sum().backward()
        assert [
            n for n, p in stage.model.named_parameters() if p.grad is None or not p.grad.isfinite().all()
        ] == []


def test_it_runs_under_autocast(stage):
    with torch.autocast("cpu", torch.bfloat16):
        output = stage.model(batch := stage.load(range(3)))
    torch.testing.assert_close(stage.model.loss(output, batch), losses(stage, range(3)), rtol=0.05, atol=0)
