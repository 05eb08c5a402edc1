"""Held-out questions: scoring them, and fitting the confidence on them. Each rank takes a share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow

from amgn.config import Calibration, CitingConfig, Rules
from amgn.data import metrics
from amgn.data.example import Example, Selection, may_lack_answers
from amgn.data.gold import shared_convention
from amgn.data.submission import Submission
from amgn.features.casing import respelt
from amgn.features.features import report_dropped
from amgn.features.labels import is_right
from amgn.nn.calibration import fit_curve
from amgn.pipeline import Pipeline, windows
from amgn.prediction import Prediction
from amgn.readers.decoding import or_not_found
from amgn.readers.joint import JointReader
from amgn.saving import checkpoint
from amgn.selectors import Selector
from amgn.text.words import fold
from amgn.utils.checksums import checksum_bytes
from amgn.utils.progress import progress
from amgn_train.data.borrowing import BorrowingQuestions
from amgn_train.data.cache import Cache, Rows, fingerprint
from amgn_train.data.prepare import code_digest
from amgn_train.data.questions import Questions
from amgn_train.data.states import States
from amgn_train.ranks import Ranks

_BATCH_SIZE = 8  # As in `amgn predict`, so that both round alike.
_FEWEST_ANSWERS = 30  # Of one kind, for its confidence to be fitted.
_INDICES = pyarrow.list_(pyarrow.int32())
_SELECTIONS = pyarrow.schema(
    {"paragraphs": _INDICES, "pairs": pyarrow.list_(_INDICES), "chances": pyarrow.list_(pyarrow.float64())}
)


class DevSet:
    """All ranks call its methods together, and all get the same scores.

    With `borrow`, a question that has one paragraph gets so many more, as it would in `ask`.
    """

    def __init__(
        self, source: str, limit: int | None, cache: Cache, ranks: Ranks, *, borrow: int = 0
    ) -> None:
        self._questions, self._cache, self._ranks = Questions(source, limit, unique_ids=True), cache, ranks
        if borrow:
            self._questions = BorrowingQuestions(self._questions, borrow)
        self._convention = shared_convention(self._questions.conventions, source)
        self.digest, self.has_facts = self._questions.digest, self._questions.most_gold > 0
        self._latest: tuple[str, list[Prediction]] = ("", [])  # With the checksum of the weights.

    def _windows(self) -> Iterator[list[Example]]:
        ranks, count = self._ranks, len(self._questions)
        with progress("scoring", len(range(ranks.rank, count, ranks.world_size)), show=ranks.is_main) as bar:
            for window in windows(islice(self._questions, ranks.rank, None, ranks.world_size), _BATCH_SIZE):
                yield window
                bar.update(len(window))

    def score_selector(self, selector: Selector, rules: Rules) -> dict[str, float]:
        """The share of questions for which it selects every gold paragraph."""
        mine = [
            example.is_covered_by(selection.paragraphs)
            for window in self._windows()
            for example, selection in zip(
                window, selector.select([respelt(example, rules) for example in window], rules), strict=True
            )
            if example.has_facts
        ]
        covered = [question for share in self._ranks.gather(mine) for question in share]
        return {"gold_paragraphs_selected": sum(covered) / len(covered)}

    def _select(self, pipeline: Pipeline, selector: str, window: list[Example]) -> list[Selection]:
        """Through the cache, for every later scoring with this `selector`, in this run or in another."""

        def build() -> Iterator[Rows]:
            yield [
                {
                    "paragraphs": s.paragraphs,
                    "pairs": list(map(sorted, s.pairs)),
                    "chances": [*s.pairs.values()],
                }
                for s in pipeline.select(window)
            ]

        settings = (
            pipeline.config.selector.model_dump(),
            pipeline.rules.recase,
            pipeline.device.type,
            pipeline.precisions[0],
        )
        asked = [checksum_bytes(repr(example).encode()) for example in window]
        key = f"selections-{fingerprint(selector, settings, asked, code_digest(readers=False))}"
        return [
            Selection(row["paragraphs"], dict(zip(map(frozenset, row["pairs"]), row["chances"], strict=True)))
            for row in self._cache.table(key, _SELECTIONS, build).to_pylist()
        ]

    def _predict(self, model: Path) -> list[Prediction]:
        """Each question's best answer, exactly once, with the model's own probability as its confidence."""
        weights = checkpoint.stated_checksum(model / checkpoint.WEIGHTS)
        if weights is not None and weights == self._latest[0]:
            return self._latest[1]
        pipeline, mine = Pipeline.from_pretrained(model, self._ranks.device), list[Prediction]()
        if isinstance(pipeline.reader.config, CitingConfig):
            pipeline.reader.config = pipeline.reader.config.model_copy(update={"calibration": Calibration()})
        if isinstance(pipeline.reader, JointReader) and pipeline.reader.config.frozen:
            pipeline.reader.stored_states = States(pipeline.reader, self._cache).of_batch
        selector = checkpoint.checksum_part(model, "selector")
        for window in self._windows():
            selections = self._select(pipeline, selector, window)
            shown = pipeline.explain(window, selections, _BATCH_SIZE, chains=False, abstain=False)
            mine += (explanation.prediction for explanation in shown)
        self._latest = weights or "", [found for share in self._ranks.gather(mine) for found in share]
        return self._latest[1]

    def score_model(self, model: Path) -> tuple[Submission, dict[str, Any]]:
        """What `amgn predict` would write for these questions, and its scores."""
        questions, predictions = self._questions, self._predict(model)
        if may_lack_answers(self._convention):
            reader = checkpoint.load_config(model).reader
            predictions = [or_not_found(prediction, reader) for prediction in predictions]
        found = {prediction.id: prediction for prediction in predictions}
        gold = {example.id: example.labels for example in questions if example.labels}
        submission = Submission(
            {id: found[id].answer for id in gold},
            {id: found[id].supporting_facts for id in gold},
            self._convention,
        )
        self._ranks.say(report_dropped(prediction.dropped for prediction in predictions))
        scores = {**metrics.evaluate(submission, gold), "questions": len(predictions)}
        if selected := [e.is_covered_by(found[e.id].paragraph_indices) for e in questions if e.has_facts]:
            scores["gold_paragraphs_selected"] = sum(selected) / len(selected)
        return submission, scores

    def answers(self, model: Path) -> Iterator[tuple[Example, Prediction]]:
        """Each question with its best answer, whose confidence is not calibrated."""
        found = {prediction.id: prediction for prediction in self._predict(model)}
        return ((example, found[example.id]) for example in self._questions)


def calibrate(
    model: Path, held_out: Sequence[DevSet], trained: Questions, ranks: Ranks, *, again: bool
) -> None:
    """Fit a finished model's confidence, and save the curves in its settings. All ranks call this together.

    Args:
        model: Its folder.
        held_out: The questions to fit on.
        trained: Those that it was trained on, which are left out.
        ranks: The first one writes.
        again: Whether to replace curves that the model already has.
    """
    if not held_out:
        return
    config = checkpoint.load_config(model)
    if not isinstance(config.reader, CitingConfig) or (
        config.reader.calibration != Calibration() and not again
    ):
        return
    reader = config.reader.model_copy(update={"calibration": Calibration()})
    seen = {fold(example.question) for example in trained}
    outcomes: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    for example, best in (pair for questions in held_out for pair in questions.answers(model)):
        if example.labels and fold(example.question) not in seen:
            said = or_not_found(best, reader)
            kind = "not_found" if not said.found else "span" if said.source else "yes_no"
            outcomes[kind].append((said.confidence, is_right(example.labels, said.answer)))
    curves = {
        k: fit_curve(*zip(*rows, strict=True)) for k, rows in outcomes.items() if len(rows) >= _FEWEST_ANSWERS
    }
    if not curves:
        ranks.say(
            f"note: the confidence is left as it was. Calibrating it takes {_FEWEST_ANSWERS} answers of one "
            "kind, to questions that were not trained on."
        )
        return
    ranks.say(
        "calibrated the confidence on " + ", ".join(f"{len(outcomes[k]):,} {k}" for k in curves) + " answers"
    )
    ranks.wait()  # Every rank has read the settings as they were.
    if ranks.is_main:
        reader = reader.model_copy(update={"calibration": Calibration(**curves)})
        checkpoint.save_config(model, config.model_copy(update={"reader": reader}))
    ranks.wait()
