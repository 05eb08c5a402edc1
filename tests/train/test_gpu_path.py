"""What a GPU would feel, counted on a CPU with the settings that a GPU gets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from amgn.features.batch import collate_tokens
from amgn.readers import READERS, reader_type
from amgn_train import hardware
from amgn_train.data.batches import BatchOrder
from amgn_train.data.loading import pad_tokens
from amgn_train.ranks import Ranks
from amgn_train.recipe_loading import load_recipe
from amgn_train.trainer import Trainer
from tests import samples
from tests.train.stages import reader_stage, selector_stage, with_a_nan

ALONE = Ranks(samples.CPU)
STAGES = [(kind, part) for kind in READERS for part in reader_type(kind).parts]
STAGES += [("single", "selector"), ("two-hop", "selector")]


def on_a_gpu(*settings):
    return hardware.for_device(load_recipe("tiny", ["micro_batch_size=2", *settings]), torch.device("cuda"))


def stage_of(kind, part):
    if part == "selector":
        recipe = on_a_gpu(f"selector.kind={kind}")
        return selector_stage(recipe), recipe
    recipe = on_a_gpu(f"reader.kind={kind}")
    return reader_stage(recipe, part), recipe


class Waits(TorchFunctionMode):
    """The calls that would read a GPU's memory, need a shape that depends on it, or make a tensor off it."""

    MAKERS = ("arange", "zeros", "ones", "full", "empty", "eye", "tensor", "linspace", "rand", "randn")

    READS = (
        *("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
        *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "equal"),
    )

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in ("__getitem__", "__setitem__", "index_put", "index_put_"):
            indices = args[1] if isinstance(args[1], tuple | list) else [args[1]]
            self.found += [name for index in indices if getattr(index, "dtype", None) == torch.bool]
        elif name in self.READS or (name == "where" and len(args) == 1):
            self.found.append(name)
        elif name in self.MAKERS and "device" not in (kwargs or {}):
            self.found.append(f"{name} on the CPU")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("kind", "part"), STAGES)
def test_a_step_never_waits_for_the_device_and_padding_changes_no_loss(kind, part):
    stage, recipe = stage_of(kind, part)
    trainer = Trainer(stage, recipe, ALONE)
    passes = trainer.load([0, 5, 12])
    with Waits() as waits:
        trainer.step(0, passes, 1.0)
        assert not waits.found
        steps = trainer.read_steps()
        assert waits.found == ["tolist"]
    model = stage.model.eval()
    padded, plain = (model.loss(model(batch), batch) for batch in (passes[0][0], stage.load([0, 5])))
    torch.testing.assert_close(padded, plain)
    (step,) = steps
    assert not step.terms or sum(step.terms.values()) == pytest.approx(step.loss, rel=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_nan_gradient_ends_the_run_unless_loss_scaling_skips_it(precision):
    ending = with_a_nan([f"precision={precision}"], ALONE)
    assert ending == [[2], 1] if precision == "fp16" else "gradients are not finite at step 2" in ending
    assert "not finite before the first step" in with_a_nan([f"precision={precision}"], ALONE, step=0)


@pytest.mark.parametrize("pad", [True, False])
def test_an_epoch_has_at_most_16_lengths_on_a_gpu_and_no_padding_on_a_cpu(pad):
    settings = ["reader.max_length=512", "reader.kind=qfe"]
    recipe = on_a_gpu(*settings) if pad else load_recipe("tiny", settings)
    stage, lengths = reader_stage(recipe), np.random.default_rng(0).integers(20, 513, 300)
    trainer = Trainer(stage, recipe, ALONE)
    row = samples.features()[0]
    for name in ("entity_start", "entity_end", "sentence_start", "sentence_end"):  # Within any length.
        setattr(row, name, [min(token, 19) for token in getattr(row, name)])

    def load(indices):
        rows = [
            replace(row, input_ids=[5] * n, type_ids=[0] * n, token_paragraph=[0] * n)
            for n in lengths[indices]
        ]
        return stage.model.collate(rows, samples.CPU)

    trainer._stage = replace(stage, load=load)
    batches = BatchOrder(lengths, 4, 0).between(0, 75)
    seen = {batch.tokens.mask.shape[1] for indices in batches for batch, _ in trainer.load(indices)}
    assert len(seen) == 16 if pad else len(seen) > 16 and seen <= set(lengths)


@given(max_length=st.integers(32, 32_768))
def test_any_max_length_gives_at_most_16_lengths_and_none_beyond_it(max_length):
    lengths = np.linspace(1, max_length, 40).astype(int)
    padded = [pad_tokens(torch.zeros(1, n), max_length).shape[1] for n in lengths]
    assert len(set(padded)) <= 16 and all(n <= p <= max_length for n, p in zip(lengths, padded, strict=True))
    assert pad_tokens(collate_tokens([[7]], [[0]], samples.CPU), max_length).mask.sum() == 1


def test_what_a_micro_batch_may_hold_is_half_of_the_memory_that_the_optimizer_leaves():
    layer = torch.nn.Linear(1000, 1, bias=False)  # It keeps each example's 4,000 bytes of input.
    sizes = [
        hardware.largest_micro_batch(layer, lambda count: layer(torch.ones(count, 1000)), free)
        for free in (0, 16_000 + 10 * 8_000, 16_000 + 10 * 8_000 - 1)
    ]
    assert sizes == [1, 10, 9]


@pytest.mark.parametrize(("free", "size"), [(0, 1), (10**10, 4)])
def test_the_micro_batch_follows_the_memory_up_to_the_whole_batch(monkeypatch, free, size):
    monkeypatch.setattr(hardware, "free_bytes", lambda device: free)
    monkeypatch.setattr(hardware, "_ON_A_CPU", hardware._ON_A_GPU)
    recipe = load_recipe("tiny")
    assert len(Trainer(selector_stage(recipe), recipe, ALONE).load(range(4))) == 4 // size


def test_compile_takes_each_layer_of_the_encoder(monkeypatch):
    compiled = []
    monkeypatch.setattr(GradientCheckpointingLayer, "compile", lambda self, **_: compiled.append(self))
    recipe = load_recipe("tiny", ["compile=true"])
    stage = selector_stage(recipe)
    Trainer(stage, recipe, ALONE)
    assert compiled == list(stage.model.pretrained()[0].encoder.layer)
