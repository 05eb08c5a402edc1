import copy

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from amgn.config import EncoderConfig
from amgn.features.batch import collate_tokens
from amgn.nn import encoder, speedups
from amgn.nn.lora import add_adapters, merge_adapters
from amgn.nn.precision import packs
from amgn.nn.speedups import pack_frozen_layers, set_precision
from amgn_train.engines.base import DTYPES, autocast
from tests import samples

TOKENS = collate_tokens([[5, 6, 7, 8], [9], [6, 5]], [[0] * 4, [0], [0, 0]], samples.CPU)


def small(auto_class, family, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, vocab_size=10, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8
    )
    config.update({"initializer_range": 0.5, **settings})
    return auto_class.from_config(config).eval()


def adapted():
    model = small(AutoModel, "bert")
    add_adapters(model, EncoderConfig(adapter_rank=2))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def with_gradients(model, output):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return output, torch.autograd.grad(output.sin().sum(), trained, materialize_grads=True)


@pytest.mark.parametrize("family", speedups.BERT_LIKE)
@pytest.mark.parametrize("first_only", [False, True])
def test_skipping_padding_changes_no_output_and_no_gradient(family, first_only):
    plain = small(AutoModelForSequenceClassification if first_only else AutoModel, family)
    lean = copy.deepcopy(plain)
    speedups.skip_padding(lean.base_model, first_token_only=first_only)
    results = []
    for model in (lean, plain):
        output = encoder.run(model, TOKENS)[0]
        results.append(with_gradients(model, output if first_only else output[TOKENS.mask]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert encoder.run(lean.base_model, TOKENS)[0][0, 1:].any() != first_only
    assert not encoder.run(lean.base_model, TOKENS)[0][~TOKENS.mask].any()


@pytest.mark.parametrize("family", encoder._PLAIN_ATTENTION)
def test_the_finished_mask_of_training_hides_what_the_plain_one_does(family):
    model = small(AutoModel, family)
    expected = encoder.run(model, TOKENS)[0]
    model.training = True  # Not its layers, whose dropout stays off.
    assert encoder.uses_sdpa(model)
    torch.testing.assert_close(encoder.run(model, TOKENS)[0], expected)


def test_an_adapted_layer_adds_twice_the_product_of_its_two_matrices():
    model = small(AutoModel, "bert")
    add_adapters(model, EncoderConfig(adapter_rank=2))
    layer, inputs = model.encoder.layer[0].intermediate.dense, torch.randn(2, 3, 8)
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    expected = with_gradients(
        layer, layer.base_layer(inputs) + 2 * layer.lora_B["default"](layer.lora_A["default"](inputs))
    )
    torch.testing.assert_close(with_gradients(layer, layer(inputs)), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(inputs).float(), expected[0], rtol=0.05, atol=0.1)


@torch.no_grad()
def test_merged_adapters_give_what_the_adapters_did():
    model = adapted()
    expected = encoder.run(model, TOKENS)[0]
    merge_adapters(model)
    assert not any("lora" in name for name in model.state_dict())
    torch.testing.assert_close(encoder.run(model, TOKENS)[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "forward_error", "backward_error"), [("fp32", 1e-5, 1e-4), ("bf16", 0.03, 0.1)]
)
def test_packed_frozen_layers_keep_the_outputs_and_the_gradients(precision, forward_error, backward_error):
    if not packs(precision, samples.CPU):
        pytest.skip(f"needs an x86 CPU with {precision}")
    model = adapted()
    speedups.skip_padding(model)
    exact, expected = with_gradients(model, encoder.run(model, TOKENS)[0])
    pack_frozen_layers(model, DTYPES[precision])
    with autocast(samples.CPU, precision):
        output = encoder.run(model, TOKENS)[0].float()
    _, found = with_gradients(model, output)
    found, expected = (torch.cat([g.flatten() for g in gradients]) for gradients in (found, expected))
    assert (output - exact).norm() < forward_error * exact.norm()
    assert (found - expected).norm() < backward_error * expected.norm()


@pytest.mark.parametrize("activation", ["gelu", "relu", "gelu_new"])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("bf16", 0.03)])
@torch.no_grad()
def test_an_encoder_for_prediction_keeps_its_own_activation(activation, precision, error):
    model = small(AutoModel, "bert", hidden_act=activation)
    expected = encoder.run(model, TOKENS)[0][TOKENS.mask]
    speedups.skip_padding(model)
    set_precision(model, precision)
    assert (encoder.run(model, TOKENS)[0][TOKENS.mask] - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("family", speedups.BERT_LIKE)
@pytest.mark.parametrize("training", [False, True])
def test_joining_the_projections_changes_no_output_gradient_or_draw_of_dropout(family, training):
    plain = small(AutoModel, family).double().train(training)
    lean = copy.deepcopy(plain)
    speedups.join_projections(lean)
    lean.encoder.layer[0].attention.self.query.register_forward_hook(lambda *_: pytest.fail("not joined"))
    results = []
    for model in (lean, plain):
        torch.manual_seed(0)
        output = encoder.run(model, TOKENS, output_hidden_states=True)
        results.append((output.hidden_states, with_gradients(model, output[0])))
    torch.testing.assert_close(*results)
