"""The two passes of a run that need no gradients. Each rank takes a share of the questions."""

from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow

from amgn.data import metrics
from amgn.data.example import Convention
from amgn.data.submission import Submission
from amgn.features.dropped import report_dropped
from amgn.features.labels import training_paragraphs
from amgn.features.tokens import PairEncoder
from amgn.pipeline import Pipeline
from amgn.selectors import Selector
from amgn.utils.progress import progress
from amgn_train.data.prepare import Preparation
from amgn_train.data.questions import Questions
from amgn_train.ranks import Ranks

_CHOSEN = pyarrow.schema([("paragraphs", pyarrow.list_(pyarrow.int32()))])


def choose_paragraphs(
    selector: Selector, encode: PairEncoder, preparation: Preparation, key: str, ranks: Ranks
) -> list[list[int]]:
    """The paragraphs that each question needs, then the others that the selector picks, up to `top_k`."""
    questions, top_k = preparation.questions, selector.config.top_k
    cached = preparation.cache.find(key)
    if all(ranks.gather(cached is not None)) and cached is not None:
        return cached["paragraphs"].to_pylist()
    mine = {}
    with progress("ranking distractors", -(-len(questions) // ranks.world_size), show=ranks.is_main) as bar:
        for chunk in questions.chunks(ranks.rank, ranks.world_size):
            # SQuAD's and BoolQ's questions have one paragraph, which leaves nothing to rank.
            contested = {position: example for position, example in chunk if len(example.readable()) > 1}
            selections = selector.select(encode, list(contested.values())) if contested else []
            best = dict(zip(contested, selections, strict=True))
            for position, example in chunk:
                selected = best[position].paragraphs if position in best else example.readable()
                mine[position] = training_paragraphs(example, selected, top_k)
            bar.update(len(chunk))
    chosen = {position: row for share in ranks.gather(mine) for position, row in share.items()}
    table = preparation.cache.table(
        key, _CHOSEN, lambda: [[{"paragraphs": chosen[i]} for i in sorted(chosen)]]
    )
    return table["paragraphs"].to_pylist()


def score(
    model: Path, questions: Questions, convention: Convention, ranks: Ranks
) -> tuple[Submission, dict[str, Any]]:
    """Predict each question exactly once, and score them all."""
    pipeline = Pipeline.from_pretrained(model, ranks.device)
    with progress(
        "scoring", len(range(ranks.rank, len(questions), ranks.world_size)), show=ranks.is_main
    ) as bar:
        share = islice(questions, ranks.rank, None, ranks.world_size)
        mine = list(pipeline.predict(share, advance=bar.update, chains=False))
    found = {prediction.id: prediction for part in ranks.gather(mine) for prediction in part}
    gold = {example.id: example.labels for example in questions if example.labels}
    submission = Submission(
        {id: found[id].answer for id in gold}, {id: found[id].supporting_facts for id in gold}, convention
    )
    ranks.say(report_dropped(prediction.dropped for prediction in found.values()))
    scores = {**metrics.evaluate(submission, gold), "questions": sum(ranks.gather(len(mine)))}
    if selected := [e.is_covered_by(found[e.id].paragraph_indices) for e in questions if e.has_facts]:
        scores["gold_paragraphs_selected"] = sum(selected) / len(selected)
    return submission, scores
