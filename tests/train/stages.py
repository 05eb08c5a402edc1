"""Small models to train, the same in the tests and in the ranks that they start."""

import numpy as np

from amgn.features.tokens import PairEncoder
from amgn_train.trainer import Stage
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
