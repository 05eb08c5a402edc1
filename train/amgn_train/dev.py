"""Scoring the dev questions, during training and after it. Each rank takes a share of them."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from amgn.data import metrics
from amgn.data.example import Example
from amgn.data.gold import shared_convention
from amgn.data.selection import Selection
from amgn.data.submission import Submission
from amgn.features.casing import recase
from amgn.features.dropped import report_dropped
from amgn.features.tokens import PairEncoder
from amgn.pipeline import Pipeline, windows
from amgn.prediction import Prediction
from amgn.selectors import Selector
from amgn.utils.attention import for_any_length
from amgn.utils.progress import progress
from amgn_train.data.questions import Questions
from amgn_train.ranks import Ranks

_BATCH_SIZE = 8  # As in `amgn predict`, so that both round alike.


class DevSet:
    """All ranks call its methods together, and all get the same scores."""

    def __init__(self, source: str, limit: int | None, ranks: Ranks) -> None:
        self._questions, self._ranks = Questions(source, limit, unique_ids=True), ranks
        self._convention = shared_convention(self._questions.conventions, source)
        self.digest, self.has_facts = self._questions.digest, self._questions.most_gold > 0
        self._selections: dict[int, list[Selection]] = {}  # By window.

    def _windows(self) -> Iterator[list[Example]]:
        ranks, count = self._ranks, len(self._questions)
        with progress("scoring", len(range(ranks.rank, count, ranks.world_size)), show=ranks.is_main) as bar:
            for window in windows(islice(self._questions, ranks.rank, None, ranks.world_size), _BATCH_SIZE):
                yield window
                bar.update(len(window))

    @for_any_length()
    def score_selector(self, selector: Selector, encode: PairEncoder) -> dict[str, float]:
        """The share of questions for which it selects every gold paragraph."""
        mine = [
            example.is_covered_by(selection.paragraphs)
            for window in self._windows()
            for example, selection in zip(
                window, selector.select(encode, list(map(recase, window))), strict=True
            )
            if example.has_facts
        ]
        covered = [question for share in self._ranks.gather(mine) for question in share]
        return {"gold_paragraphs_selected": sum(covered) / len(covered)}

    @for_any_length()
    def score_model(self, model: Path) -> tuple[Submission, dict[str, Any]]:
        """Predict each question exactly once, and score them all.

        A run's selector is finished by now, so what it selects the first time serves every later call.
        """
        pipeline, ranks, questions = (
            Pipeline.from_pretrained(model, self._ranks.device),
            self._ranks,
            self._questions,
        )
        mine: list[Prediction] = []
        for number, window in enumerate(self._windows()):
            if number not in self._selections:
                self._selections[number] = pipeline.select(window)
            explanations = pipeline.explain(window, self._selections[number], _BATCH_SIZE, chains=False)
            mine += (explanation.prediction for explanation in explanations)
        found = {prediction.id: prediction for share in ranks.gather(mine) for prediction in share}
        gold = {example.id: example.labels for example in questions if example.labels}
        submission = Submission(
            {id: found[id].answer for id in gold},
            {id: found[id].supporting_facts for id in gold},
            self._convention,
        )
        ranks.say(report_dropped(prediction.dropped for prediction in found.values()))
        scores = {**metrics.evaluate(submission, gold), "questions": sum(ranks.gather(len(mine)))}
        if selected := [e.is_covered_by(found[e.id].paragraph_indices) for e in questions if e.has_facts]:
            scores["gold_paragraphs_selected"] = sum(selected) / len(selected)
        return submission, scores
