"""Small models to train, the same in the tests and in the ranks that they start."""

from contextlib import closing
from itertools import count

import numpy as np

from amgn.errors import UserError
from amgn.features.tokens import PairEncoder
from amgn_train.recipe_loading import load_recipe
from amgn_train.trainer import Stage, Trainer
from tests import samples


def reader_stage(recipe, part=""):
    """Thirteen rows. Where a reader has one row a question, they are the samples' in order."""
    reader = samples.reader(recipe).eval()
    spec = reader.dataset_spec(part, samples.tokenizer().backend_tokenizer)
    rows = [
        row
        for i, e in enumerate(samples.examples())
        for row in spec.rows(e, 1 if part == "scorer" else i, (e.gold() + e.distractors())[: 2 + i % 3])
    ]
    rows = [rows[round(i * (len(rows) - 1) / 12)] for i in range(13)]
    return Stage(
        "reader",
        reader.get_submodule(part),
        recipe.reader_training,
        np.zeros(len(rows)),
        lambda indices: spec.collate([rows[i] for i in indices], samples.CPU),
    )


def with_a_nan(settings, ranks, step=2):
    """Three steps, of which that one has a finite loss and a NaN gradient on the last rank. 0 is the warm-up.

    Returns the error, or else the numbers of the skipped steps and their count.
    """
    recipe = load_recipe("tiny", settings)
    stage, calls = reader_stage(recipe), count()

    def spoil(module, inputs, output):
        if next(calls) == step and ranks.rank == ranks.world_size - 1:
            output.register_hook(lambda gradient: gradient * float("nan"))

    stage.model.support_head.register_forward_hook(spoil)
    try:
        trainer = Trainer(stage, recipe, ranks)
        for number in range(3):
            trainer.step(number, trainer.load([0, 1, 2, 3]), 1.0)
        with closing(trainer.state.engine):
            return [[s.number for s in trainer.read_steps() if s.skipped], trainer.state.skipped_steps]
    except UserError as error:
        return str(error)


def selector_stage(recipe):
    selector = samples.selector(recipe)
    encode = PairEncoder(samples.tokenizer().backend_tokenizer, recipe.selector.max_length)
    rows = [
        row
        for i, e in enumerate(samples.examples())
        for row in selector.rows(encode, e, (e.gold() + e.distractors())[: 1 + i % 4])
    ]
    return Stage(
        "selector",
        selector,
        recipe.reader_training,
        np.array([len(row.input_ids) for row in rows]),
        lambda indices: selector.collate([rows[i] for i in indices], samples.CPU),
    )
