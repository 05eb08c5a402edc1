"""Choosing the paragraphs that the reader trains on. Each rank takes a share of the questions."""

from collections.abc import Callable

import pyarrow

from amgn.features.labels import training_paragraphs
from amgn.features.tokens import PairEncoder
from amgn.selectors import Selector
from amgn.utils.attention import for_any_length
from amgn.utils.progress import progress
from amgn_train.data.prepare import Preparation
from amgn_train.ranks import Ranks

_CHOSEN = pyarrow.schema([("paragraphs", pyarrow.list_(pyarrow.int32()))])


@for_any_length()
def choose_paragraphs(
    load: Callable[[], Selector], encode: PairEncoder, preparation: Preparation, key: str, ranks: Ranks
) -> list[list[int]]:
    """The paragraphs that each question needs, then the others that the selector picks, up to `top_k`."""
    cached = preparation.cache.find(key)
    if all(ranks.gather(cached is not None)) and cached is not None:
        return cached["paragraphs"].to_pylist()
    questions, selector, mine = preparation.questions, load(), {}
    with progress("ranking distractors", -(-len(questions) // ranks.world_size), show=ranks.is_main) as bar:
        for chunk in questions.chunks(ranks.rank, ranks.world_size):
            # SQuAD's and BoolQ's questions have one paragraph, which leaves nothing to rank.
            contested = {position: example for position, example in chunk if len(example.readable()) > 1}
            selections = selector.select(encode, list(contested.values())) if contested else []
            best = dict(zip(contested, selections, strict=True))
            for position, example in chunk:
                selected = best[position].paragraphs if position in best else example.readable()
                mine[position] = training_paragraphs(example, selected, selector.config.top_k)
            bar.update(len(chunk))
    chosen = {position: row for share in ranks.gather(mine) for position, row in share.items()}
    table = preparation.cache.table(
        key, _CHOSEN, lambda: [[{"paragraphs": chosen[i]} for i in sorted(chosen)]]
    )
    return table["paragraphs"].to_pylist()
