"""HotpotQA's twelve official figures."""

import json
import re
import string
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from amgn.data.example import Fact, Labels, parse_facts
from amgn.errors import UserError

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])


class Score(NamedTuple):
    em: float = 0.0
    f1: float = 0.0
    prec: float = 0.0
    recall: float = 0.0


PREFIXES = {"answer": "", "support": "sp_", "joint": "joint_"}
KEYS = tuple(prefix + name for prefix in PREFIXES.values() for name in Score._fields)


@dataclass(frozen=True)
class Submission:
    """The official prediction format."""

    answer: dict[str, str]
    sp: dict[str, tuple[Fact, ...]]

    def to_json(self) -> str:
        return json.dumps({"answer": self.answer, "sp": self.sp}) + "\n"

    @staticmethod
    def load(path: Path) -> "Submission":
        try:
            data = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not a valid JSON prediction file: {error}") from None
        if not isinstance(data, dict) or not all(isinstance(data.get(key), dict) for key in ("answer", "sp")):
            raise UserError(f'{path} must be a prediction file: an object whose "answer" and "sp" map ids')
        for id, answer in data["answer"].items():
            if not isinstance(answer, str):
                raise UserError(f"{path}: the answer for id {id!r:.80} must be text, got {answer!r:.80}")
        facts = {id: parse_facts(value, f"{path}: sp of {id!r:.80}") for id, value in data["sp"].items()}
        return Submission(data["answer"], facts)


def _score(exact: float, precision: float, recall: float) -> Score:
    f1 = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
    return Score(float(exact), f1, precision, recall)


def _words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_PUNCTUATION)).split()


def answer_score(predicted: str, gold: str) -> Score:
    ours, theirs = _words(predicted), _words(gold)
    common = (Counter(ours) & Counter(theirs)).total()
    if not common or (ours != theirs and (ours in _ALL_OR_NOTHING or theirs in _ALL_OR_NOTHING)):
        return Score(em=float(ours == theirs))
    return _score(ours == theirs, common / len(ours), common / len(theirs))


def support_score(predicted: set[Fact], gold: set[Fact]) -> Score:
    common = len(predicted & gold)
    return _score(predicted == gold, common / max(len(predicted), 1), common / max(len(gold), 1))


def evaluate(submission: Submission, gold: Mapping[str, Labels]) -> dict[str, float]:
    """Means over `gold`, as fractions. A missing prediction scores zero."""
    totals = dict.fromkeys(KEYS, 0.0)
    for id, labels in gold.items():
        answer = answer_score(submission.answer[id], labels.answer) if id in submission.answer else Score()
        support = support_score(set(submission.sp[id]), set(labels.facts)) if id in submission.sp else Score()
        joint = _score(answer.em * support.em, answer.prec * support.prec, answer.recall * support.recall)
        for key, value in zip(KEYS, (*answer, *support, *joint), strict=True):
            totals[key] += value
    return {key: total / len(gold) for key, total in totals.items()}


def evaluate_by_type(submission: Submission, gold: Mapping[str, Labels]) -> dict[str, dict[str, float]]:
    types = sorted({labels.type for labels in gold.values() if labels.type})
    return {kind: evaluate(submission, {i: g for i, g in gold.items() if g.type == kind}) for kind in types}
