"""Choosing the paragraphs that the reader trains on. Each rank takes a share of the questions."""

from collections.abc import Callable

import numpy as np
import pyarrow

from amgn.data.example import Example
from amgn.features.labels import training_paragraphs, without_gold
from amgn.features.tokens import PairEncoder
from amgn.selectors import Selector
from amgn.utils.attention import for_any_length
from amgn.utils.progress import progress
from amgn_train.data.prepare import Preparation
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe

_CHOSEN = pyarrow.schema([("paragraphs", pyarrow.list_(pyarrow.int32()))])


def _is_contested(example: Example) -> bool:
    """Whether there is anything to rank: not so with one paragraph, or with gold ones alone."""
    return len(example.readable()) > max(len(example.gold()), 1)


@for_any_length()
def choose_paragraphs(
    load: Callable[[], Selector],
    encode: PairEncoder,
    preparation: Preparation,
    recipe: Recipe,
    key: str,
    ranks: Ranks,
) -> list[list[int]]:
    """The paragraphs that each question needs, then the others that the selector picks, up to `top_k`.

    A question that has borrowed paragraphs reads a random number of them. The share `recipe.withhold` of the
    questions read distractors in place of their gold paragraphs. Either way, the number of paragraphs says
    nothing of which of a data set's questions can be answered.
    """
    cached = preparation.cache.find(key)
    if all(ranks.gather(cached is not None)) and cached is not None:
        return cached["paragraphs"].to_pylist()
    questions, selector, mine = preparation.questions, load(), {}
    top_k = selector.config.top_k
    with progress("ranking distractors", -(-len(questions) // ranks.world_size), show=ranks.is_main) as bar:
        for chunk in questions.chunks(ranks.rank, ranks.world_size):
            contested = {at: e for at, e in chunk if at not in questions.borrowed and _is_contested(e)}
            selections = selector.select(encode, list(contested.values())) if contested else []
            best = dict(zip(contested, selections, strict=True))
            for position, example in chunk:
                selected = best[position].paragraphs if position in best else example.readable()
                random = np.random.default_rng([recipe.seed, position, 1])  # Apart from the shuffle's.
                if position in questions.borrowed:
                    reads = selected[: 1 + random.integers(top_k)]
                else:
                    reads = training_paragraphs(example, selected, top_k)
                mine[position] = without_gold(example, reads) if random.random() < recipe.withhold else reads
            bar.update(len(chunk))
    chosen = {position: row for share in ranks.gather(mine) for position, row in share.items()}
    table = preparation.cache.table(
        key, _CHOSEN, lambda: [[{"paragraphs": chosen[i]} for i in sorted(chosen)]]
    )
    return table["paragraphs"].to_pylist()
