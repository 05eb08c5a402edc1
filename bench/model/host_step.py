"""A training step of a recipe's depth and negligible width, whose time is therefore all the host's.

`python bench/model/host_step.py RECIPE [KEY=VALUE ...]` first prints its losses and its count of ops. It then
takes a step for each line that it is given. It times whichever checkout of amgn is on its path.
"""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from amgn.features.batch import collate
from amgn.readers.amgn.model import AMGNReader
from amgn_train.ranks import join
from amgn_train.recipe_loading import load_recipe
from amgn_train.trainer import Stage, Trainer
from bench.model import synthetic

_QUESTIONS, _TOKENS, _WIDTH = 4, 32, 8
_CHECKED_STEPS = 4
# What a GPU gets by default. Its attention is one kernel, which on a CPU it is only without dropout.
_SETTINGS = [
    *("pad_lengths=true", f"micro_batch_size={_QUESTIONS}", f"reader_training.batch_size={_QUESTIONS}"),
    f"reader.node_dim={_WIDTH}",
]


def _is_op(event: Any) -> bool:
    """Whether Python or autograd called it, and not another op."""
    caller = event.cpu_parent
    return event.name.startswith("aten::") and not (caller and caller.name.startswith("aten::"))


def main(name: str, *settings: str) -> None:
    torch.set_num_threads(1)
    recipe: Any = load_recipe(name, [*_SETTINGS, *settings])
    architecture = synthetic.architecture("paper")
    architecture.update(
        {"hidden_size": _WIDTH, "intermediate_size": 4 * _WIDTH, "num_attention_heads": 1, "vocab_size": 64}
    )
    architecture.attention_probs_dropout_prob = 0.0
    rows = synthetic.features(_QUESTIONS, _TOKENS)
    for row in rows:
        row.input_ids[:] = [3 + token % 61 for token in row.input_ids]
    answers = sys.stdout
    with redirect_stdout(sys.stderr), join(recipe) as ranks:
        torch.manual_seed(0)
        reader: Any = AMGNReader(recipe.reader, recipe.graph, architecture, pretrained=False)
        batch = collate(rows, recipe.graph, ranks.device)
        stage = Stage("reader", reader, recipe.reader_training, np.full(_QUESTIONS, _TOKENS), lambda _: batch)
        trainer, loss, losses = Trainer(stage, recipe, ranks), reader.loss, []
        passes = trainer.load(range(_QUESTIONS))

        def noted(*arguments: Any) -> torch.Tensor:
            losses.append(loss(*arguments))
            return losses[-1]

        reader.loss = noted
        for number in range(_CHECKED_STEPS):
            trainer.step(number, passes, rate=100.0)  # So high that a wrong update shows in the next loss.
        del reader.loss
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            trainer.step(0, passes, rate=0.0)
        ops = sum(map(_is_op, profiler.events()))
        print(json.dumps({"losses": [x.mean().item() for x in losses], "ops": ops}), file=answers, flush=True)
        for _ in sys.stdin:
            trainer.step(0, passes, rate=0.0)
            print(file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
