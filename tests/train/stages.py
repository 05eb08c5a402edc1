"""A small reader to train, the same in the tests and in the ranks that they start."""

import numpy as np

from amgn.data.batch import collate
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
