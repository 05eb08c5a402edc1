"""A short run in each precision, on a GPU if there is one. It needs neither spaCy nor a download."""

import numpy as np
import pytest
import torch

from amgn.features.batch import collate
from amgn.readers.amgn.model import AMGNReader
from amgn_kernels import GroupUpdate
from amgn_kernels.bench.timing import DEVICE
from amgn_train.ranks import Ranks
from amgn_train.recipe_loading import load_recipe
from amgn_train.trainer import Stage, Trainer
from bench.model import synthetic


def losses(precision, backend):
    recipe = load_recipe("tiny", [f"precision={precision}", "reader.dropout=0"])
    architecture = synthetic.architecture("tiny")
    architecture.hidden_dropout_prob = architecture.attention_probs_dropout_prob = 0.0
    torch.manual_seed(0)
    reader = AMGNReader(recipe.reader, recipe.graph, architecture, pretrained=False)
    for module in reader.modules():
        if isinstance(module, GroupUpdate):
            module.backend = backend
    batch = collate(synthetic.features(4, 48), recipe.graph, torch.device("cpu"))
    trainer = Trainer(
        Stage("reader", reader, recipe.reader_training, np.zeros(4), lambda _: batch), recipe, Ranks(DEVICE)
    )
    for step in range(12):
        trainer.step(step, trainer.load(range(4)), rate=0.5)
    return [step.loss for step in trainer.read_steps()]


@pytest.fixture(scope="module")
def expected():
    return losses("fp32", "reference")


@pytest.mark.parametrize("backend", ["triton", "cuda"] if DEVICE.type == "cuda" else ["cpp"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_tracks_the_float32_reference(expected, precision, backend):
    assert expected[-1] < 0.7 * expected[0]
    assert losses(precision, backend) == pytest.approx(expected, rel=0.005 if precision == "fp32" else 0.03)
