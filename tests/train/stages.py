"""Small models to train, the same in the tests and in the ranks that they start."""

import numpy as np

from amgn.data.batch import collate
from amgn.data.tokens import PairEncoder
from amgn_train.loop import Stage
from tests import samples


def reader_stage(recipe, device=samples.CPU):
    rows = samples.features()
    return Stage(
        "reader",
        samples.reader(recipe),
        recipe.reader_training,
        np.array([len(row.input_ids) for row in rows]),
        lambda indices: collate([rows[i] for i in indices], recipe.graph, device),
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
