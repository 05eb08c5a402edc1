"""No trained parameter is one that a softmax cancels."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from amgn.nn.biases import KEY_LAYERS, fix_key_biases
from amgn.readers import READERS, reader_type
from amgn.selectors import SELECTORS
from amgn_train.recipe_loading import load_recipe
from tests.train.stages import reader_stage, selector_stage


def rounding_noise(stage):
    """The parameters whose gradient has no digit in common between float32 and float64."""
    batch, found = stage.load(range(13)), []
    for dtype in (torch.float32, torch.float64):
        model = stage.model.to(dtype)
        found.append(torch.autograd.grad(model.loss(model(batch), batch).sum(), list(model.parameters())))
    names = dict(stage.model.named_parameters())
    return [n for n, a, b in zip(names, *found, strict=True) if (a - b).norm() >= 0.1 * b.norm()]


@pytest.mark.parametrize(("kind", "part"), [(k, part) for k in READERS for part in reader_type(k).parts])
def test_readers(kind, part):
    recipe = load_recipe("tiny", [f"reader.kind={kind}"])
    assert rounding_noise(reader_stage(recipe, part)) == []


@pytest.mark.parametrize("kind", SELECTORS)
def test_selectors(kind):
    assert rounding_noise(selector_stage(load_recipe("tiny", [f"selector.kind={kind}"]))) == []


@pytest.mark.parametrize("family", KEY_LAYERS)
def test_a_fixed_key_bias_is_saved_and_changes_no_output(family):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
    encoder = AutoModel.from_config(AutoConfig.for_model(family, **sizes)).double().eval()
    trained, saved = set(dict(encoder.named_parameters())), set(encoder.state_dict())
    fix_key_biases(encoder)
    (name,) = trained - set(dict(encoder.named_parameters()))
    assert set(encoder.state_dict()) == saved
    tokens = torch.tensor([[3, 4, 5, 6]])
    before = encoder(tokens).last_hidden_state
    encoder.get_buffer(name).normal_(std=100)
    torch.testing.assert_close(encoder(tokens).last_hidden_state, before, rtol=0, atol=1e-12)
