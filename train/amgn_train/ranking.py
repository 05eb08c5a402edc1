"""Choosing the paragraphs that the reader trains on. Each rank takes a share of the questions."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow

from amgn.data.example import Example
from amgn.features.labels import is_yes_or_no, training_paragraphs, without_gold
from amgn.selectors import Selector
from amgn.utils.checksums import checksum_bytes
from amgn.utils.process import release_freed_memory
from amgn.utils.progress import progress
from amgn_train.data.prepare import Preparation
from amgn_train.data.questions import Questions, content
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe

_CHOSEN = pyarrow.schema([("paragraphs", pyarrow.list_(pyarrow.int32()))])


def _is_contested(example: Example) -> bool:
    """Whether there is anything to rank: not so with one paragraph, or with gold ones alone."""
    return len(example.readable()) > max(len(example.gold()), 1)


def _is_left_out(position: int, example: Example, questions: Questions, recipe: Recipe) -> bool:
    """Whether it is one of the yes-or-no questions that a draw puts beyond `recipe.reader_yes_no`."""
    if not (recipe.reader_yes_no and example.labels and is_yes_or_no(example.labels)):
        return False
    draw = np.random.default_rng([recipe.data_seed, position, 2]).integers(questions.yes_no_count)
    return int(draw) >= recipe.reader_yes_no


def choose_paragraphs(
    load: Callable[[], Selector],
    preparation: Preparation,
    recipe: Recipe,
    key: str,
    ranks: Ranks,
) -> list[list[int]]:
    """The paragraphs that each question needs, then the others that the selector picks, up to `top_k`.

    A question that has borrowed paragraphs reads a random number of them. The share `recipe.withhold` of the
    questions read distractors in place of their gold paragraphs. Either way, the number of paragraphs says
    nothing of which of a data set's questions can be answered. A question that is left out reads none.
    """
    cached = preparation.cache.find(key)
    if all(ranks.gather(cached is not None)) and cached is not None:
        return cached["paragraphs"].to_pylist()
    questions, selector, mine = preparation.questions, load(), dict[int, list[int]]()
    top_k = selector.config.top_k
    ranked: dict[str, Sequence[int]] = {}  # By content, so that a file that is named twice is ranked once.
    with progress("ranking distractors", -(-len(questions) // ranks.world_size), show=ranks.is_main) as bar:
        for chunk in questions.chunks(ranks.rank, ranks.world_size):
            mine |= {at: [] for at, e in chunk if _is_left_out(at, e, questions, recipe)}
            kept = [(at, e, checksum_bytes(content(e))) for at, e in chunk if at not in mine]
            new = {
                name: e
                for at, e, name in kept
                if name not in ranked and at not in questions.borrowed and _is_contested(e)
            }
            selections = selector.select(list(new.values()), recipe.reader.rules) if new else []
            ranked.update(zip(new, (selection.paragraphs for selection in selections), strict=True))
            for position, example, name in kept:
                selected = ranked.get(name) or example.readable()
                random = np.random.default_rng([recipe.data_seed, position, 1])  # Apart from the shuffle's.
                if position in questions.borrowed:
                    reads = list(selected[: 1 + int(random.integers(top_k))])
                else:
                    reads = training_paragraphs(example, selected, top_k)
                mine[position] = without_gold(example, reads) if random.random() < recipe.withhold else reads
            bar.update(len(chunk))
            if new:
                release_freed_memory()
    chosen = {position: row for share in ranks.gather(mine) for position, row in share.items()}
    table = preparation.cache.table(
        key, _CHOSEN, lambda: [[{"paragraphs": chosen[i]} for i in sorted(chosen)]]
    )
    return table["paragraphs"].to_pylist()
