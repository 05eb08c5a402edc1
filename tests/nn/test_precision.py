import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.config import EncoderConfig
from amgn.errors import UserError
from amgn.features.batch import collate
from amgn.nn.precision import Int8Linear, resolve
from amgn.nn.speedups import set_precision
from amgn_train.recipe_loading import load_recipe
from tests import samples


@given(inputs=st.integers(1, 300), outputs=st.integers(1, 40), scale=st.sampled_from([1e-3, 1.0, 1e3]))
@torch.no_grad()
def test_int8_is_within_its_rounding_and_ignores_the_other_rows(inputs, outputs, scale):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(inputs, outputs), torch.randn(2, 5, inputs) * scale
    layer.weight[0], rows[0, 0], rows[0, 1], rows[0, 2, 1:] = (
        1,
        0,
        scale,
        5 * scale,
    )  # The last would saturate.
    found, weight = Int8Linear(layer)(rows), layer.weight.abs()
    steps = (rows.amax(-1, keepdim=True) - rows.amin(-1, keepdim=True)) / 255
    bound = 0.51 * (steps * weight.sum(1) + (rows.abs() + steps).sum(-1, keepdim=True) * weight.amax(1) / 63)
    assert ((found - layer(rows)).abs() <= bound + 1e-6).all()
    torch.testing.assert_close(Int8Linear(layer)(rows[1, :1]), found[1, :1])


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
@torch.no_grad()
def test_a_lowered_encoder_gives_nearly_the_same_logits(precision):
    recipe = load_recipe("tiny")
    reader, batch = samples.reader(recipe).eval(), collate(samples.features()[:2], recipe.graph, samples.CPU)
    expected = reader(batch)
    set_precision(reader.encoder, precision)
    torch.testing.assert_close(reader(batch), expected, rtol=0, atol=0.02)
    assert not torch.equal(reader(batch).start, expected.start)


def test_a_precision_that_cannot_run_is_refused():
    for precision, device in (("int4", "cpu"), ("int8", "cuda")):
        with pytest.raises(UserError, match="precision"):
            resolve(precision, load_recipe("tiny").reader, torch.device(device))


@pytest.mark.parametrize(
    ("onednn", "bf16", "expected"),
    [
        (True, True, ["fp32", "bf16", "int8", "bf16"]),
        (True, False, ["fp32", "fp32", "int8", "int8"]),
        (False, True, ["fp32"] * 4),
    ],
)
def test_auto_takes_only_what_the_processor_is_fast_at(monkeypatch, onednn, bf16, expected):
    monkeypatch.setattr("amgn.nn.precision.has_onednn", lambda device: onednn)
    monkeypatch.setattr("amgn.nn.precision.has_bf16", lambda device: bf16)
    configs = [EncoderConfig(cpu_precision=allowed) for allowed in ("fp32", "bf16", "int8", "bf16,int8")]
    assert [resolve("auto", config, samples.CPU) for config in configs] == expected
