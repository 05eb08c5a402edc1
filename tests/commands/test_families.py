"""Each family of encoders that the manual lists trains and predicts, as selector and as reader."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from tests import samples

SHORT = ["selector_training.max_steps=2", "reader_training.max_steps=2", "optimizer=sgd"]


def options(*settings):
    return [part for setting in (*SHORT, *settings) for part in ("--set", setting)]


@pytest.fixture
def attention_calls(monkeypatch):
    """For each call of PyTorch's attention, whether cuDNN's kernel could have been chosen."""
    calls, attend = [], F.scaled_dot_product_attention

    def spy(*args, **kwargs):
        calls.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return calls


@pytest.mark.parametrize("selector", ["single", "two-hop"])
@pytest.mark.parametrize("family", samples.FAMILIES)
def test_it_trains_and_predicts_without_cudnn(
    train, amgn_command, tmp_path, attention_calls, family, selector
):
    settings = *samples.save_family(tmp_path / "encoder", family), f"selector.kind={selector}"
    recomputes = f"gradient_checkpointing={family != 'albert'}"
    train("--out", tmp_path / "model", *options(*settings, recomputes))
    amgn_command("predict", samples.DEV, "--model", tmp_path / "model", "--out", tmp_path / "out.json")
    assert len(json.loads((tmp_path / "out.json").read_text())["answer"]) == 5
    assert set(attention_calls) == (set() if family == "deberta-v2" else {False})  # It has its own attention.
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_gradient_checkpointing_runs_the_layers_again_and_changes_nothing(train, tmp_path, attention_calls):
    counts = []
    for recomputes in (True, False):
        settings = (
            "pad_lengths=true",
            f"gradient_checkpointing={recomputes}",
            f"cache_dir={tmp_path}/{recomputes}-cache",
        )
        train("--out", tmp_path / str(recomputes), *options(*settings))
        counts.append(len(attention_calls) - sum(counts))
    assert counts[0] - counts[1] == 2 * 3 * 2  # Two stages, of a warm-up and two steps, on two layers.
    torch.testing.assert_close(*(load_file(tmp_path / f"{run}/model.safetensors") for run in (True, False)))


def test_albert_is_refused_gradient_checkpointing_before_its_weights_are_needed(train, tmp_path):
    settings = samples.save_family(tmp_path / "encoder", "albert")
    (tmp_path / "encoder/model.safetensors").unlink()
    arguments = options(*settings, "gradient_checkpointing=true")
    refused = train(
        "--out", tmp_path / "model", *arguments, fails="albert, which has no gradient_checkpointing"
    )
    assert refused.stderr.count("\n") == 1 and not (tmp_path / "model").exists()
