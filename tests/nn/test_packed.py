import copy

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from amgn.config import EncoderConfig
from amgn.features.batch import collate_tokens
from amgn.nn import encoder, packed
from amgn.nn.int8_backward import use_int8_backward
from amgn.nn.lora import add_adapters
from tests import samples

TOKENS = collate_tokens([[5, 6, 7, 8], [9], [6, 5]], [[0] * 4, [0], [0, 0]], samples.CPU)


def small(auto_class, family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, vocab_size=10, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8
    )
    config.initializer_range = 0.5
    return auto_class.from_config(config).eval()


def with_gradients(model, output):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return output, torch.autograd.grad(output.sin().sum(), trained, materialize_grads=True)


@pytest.mark.parametrize("family", packed._FAMILIES)
@pytest.mark.parametrize("first_only", [False, True])
def test_skipping_padding_changes_no_output_and_no_gradient(family, first_only):
    plain = small(AutoModelForSequenceClassification if first_only else AutoModel, family)
    lean = copy.deepcopy(plain)
    packed.skip_padding(lean.base_model, first_token_only=first_only)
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


def test_an_adapted_layer_equals_pefts():
    model = small(AutoModel, "bert")
    add_adapters(model, EncoderConfig(adapter_rank=2))
    layer, inputs = model.encoder.layer[0].intermediate.dense, torch.randn(2, 3, 8)
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    expected = with_gradients(layer, type(layer).forward(layer, inputs))
    torch.testing.assert_close(with_gradients(layer, layer(inputs)), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(inputs).float(), expected[0], rtol=0.05, atol=0.1)


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs x86")
def test_the_int8_backward_pass_keeps_the_outputs_and_nearly_the_gradients():
    model = small(AutoModel, "bert")
    add_adapters(model, EncoderConfig(adapter_rank=2))
    exact, expected = with_gradients(model, encoder.run(model, TOKENS)[0])
    use_int8_backward(model)
    output, found = with_gradients(model, encoder.run(model, TOKENS)[0])
    found, expected = (torch.cat([g.flatten() for g in gradients]) for gradients in (found, expected))
    assert torch.equal(output, exact) and 0 < (found - expected).norm() < 0.05 * expected.norm()
