"""The weights of a stage that have scored best on the dev questions."""

import json
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from amgn.saving import checkpoint
from amgn.utils.atomic import write_text
from amgn.utils.json_text import load_object
from amgn_train.checkpoints import is_whole, load_verified
from amgn_train.ranks import Ranks

Scores = dict[str, float]

_CRITERIA = ("joint_f1", "f1", "gold_paragraphs_selected")  # The first that the scores have decides.


class Best:
    """They are kept on disk with their score, so a resumed run chooses as an unstopped one does.

    Args:
        score: Weights, whole on the first rank -> the same scores on every rank.
        questions: A digest of the dev questions. A score on others is forgotten.
    """

    def __init__(
        self,
        name: str,
        path: Path,
        score: Callable[[dict[str, Tensor]], Scores],
        questions: str,
        ranks: Ranks,
    ) -> None:
        self._name, self._path, self._ranks = name, path, ranks
        self._score, self._questions = score, questions
        self._latest = path.with_suffix(".json")
        self._best, scored = (-1.0, 0), -1  # Its score and step. Of equal scores, the later wins.
        if is_whole(path, ranks, "The best of the later weights are kept instead.") and ranks.is_main:
            record = checkpoint.verify_tensors(path)
            if record["questions"] == questions:
                self._best = tuple(json.loads(record["best"]))
                latest = load_object(self._latest) if self._latest.exists() else {}
                scored = max(self._best[1], latest.get(questions, 0))
        self.scored: int = ranks.gather(scored)[0]  # The last step that these questions have scored, or -1.

    def consider(self, step: int, weights: dict[str, Tensor]) -> Scores:
        """Score the weights, and keep them if they are the best so far. All ranks call this together."""
        scores = self._score(weights)
        criterion = next(name for name in _CRITERIA if name in scores)
        self._ranks.say(f"{self._name}: dev {criterion} is {scores[criterion]:.4f} after step {step}")
        if self._ranks.is_main and (scores[criterion], step) >= self._best:
            self._best = (scores[criterion], step)
            record = {"questions": self._questions, "best": json.dumps(self._best)}
            checkpoint.save_tensors(self._path, weights, record)
        if self._ranks.is_main:
            write_text(self._latest, json.dumps({self._questions: step}))
        self.scored = step
        self._ranks.wait()
        return scores

    def weights(self) -> dict[str, Tensor]:
        """The best weights, on the first rank."""
        self._ranks.say(f"{self._name}: keeping the weights of step {self._best[1]}")
        return load_verified(self._path) if self._ranks.is_main else {}
