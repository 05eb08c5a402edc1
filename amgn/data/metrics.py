"""HotpotQA's twelve official figures, by each data set's own rules."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from amgn.data.example import Convention, Fact, Labels
from amgn.data.submission import Submission

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])
_SQUAD_RULES = ("squad", "musique", "longbench")  # Yes and no are words like any other.


class Score(NamedTuple):
    em: float = 0.0
    f1: float = 0.0
    prec: float = 0.0
    recall: float = 0.0


PREFIXES = {"answer": "", "support": "sp_", "joint": "joint_"}
KEYS = tuple(prefix + name for prefix in PREFIXES.values() for name in Score._fields)


def _score(exact: float, precision: float, recall: float) -> Score:
    f1 = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
    return Score(float(exact), f1, precision, recall)


def _words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_PUNCTUATION)).split()


def answer_score(predicted: str, gold: str, convention: Convention = "hotpotqa") -> Score:
    ours, theirs = _words(predicted), _words(gold)
    common = (Counter(ours) & Counter(theirs)).total()
    if convention in _SQUAD_RULES:
        if not ours and not theirs:
            return _score(1, 1, 1)
    elif ours != theirs and (ours in _ALL_OR_NOTHING or theirs in _ALL_OR_NOTHING):
        return Score()
    return _score(ours == theirs, common / max(len(ours), 1), common / max(len(theirs), 1))


def support_score(predicted: set[Fact], gold: set[Fact]) -> Score:
    common = len(predicted & gold)
    return _score(predicted == gold, common / max(len(predicted), 1), common / max(len(gold), 1))


def _comparable(facts: Iterable[Fact], convention: Convention) -> set[Fact]:
    """2Wiki's scorer ignores the case of titles."""
    return {f if convention != "2wiki" or isinstance(f, int) else (f[0].lower(), f[1]) for f in facts}


def score_question(labels: Labels, answer: str | None, facts: Iterable[Fact] | None) -> dict[str, float]:
    """Each figure of the answer is its best over the aliases. What is not predicted scores zero.

    A question with no supporting facts gets the answer's four figures alone.
    """
    convention, said, cited = labels.convention, Score(), Score()
    if answer is not None:
        accepted = [labels.answer, *labels.aliases]
        if convention == "squad":  # A right answer of "." must not make an empty one right.
            accepted = list(filter(_words, accepted)) or [""]
        said = Score(*map(max, zip(*(answer_score(answer, g, convention) for g in accepted), strict=True)))
    if not labels.facts:
        return said._asdict()
    if facts is not None:
        cited = support_score(_comparable(facts, convention), _comparable(labels.facts, convention))
    joint = _score(said.em * cited.em, said.prec * cited.prec, said.recall * cited.recall)
    return dict(zip(KEYS, (*said, *cited, *joint), strict=True))


def score_questions(submission: Submission, gold: Mapping[str, Labels]) -> list[dict[str, float]]:
    """The figures of each question of `gold`, in its order."""
    return [
        score_question(labels, submission.answer.get(id), submission.sp.get(id))
        for id, labels in gold.items()
    ]


def means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each figure's mean over the questions that have it."""
    columns = {key: [row[key] for row in rows if key in row] for key in KEYS}
    return {key: sum(column) / len(column) for key, column in columns.items() if column}


def evaluate(submission: Submission, gold: Mapping[str, Labels]) -> dict[str, float]:
    """Means over `gold`, as fractions. Support and joint are over the questions that have facts, if any."""
    return means(score_questions(submission, gold))


def by_type(gold: Mapping[str, Labels]) -> dict[str, dict[str, Labels]]:
    """The questions of each type, with the types in alphabetical order."""
    groups: dict[str, dict[str, Labels]] = {}
    for id, labels in gold.items():
        if labels.type:
            groups.setdefault(labels.type, {})[id] = labels
    return dict(sorted(groups.items()))


def evaluate_by_type(submission: Submission, gold: Mapping[str, Labels]) -> dict[str, dict[str, float]]:
    """`evaluate` for each type of question."""
    return {kind: evaluate(submission, labels) for kind, labels in by_type(gold).items()}


def compare(
    first: Sequence[Submission], second: Sequence[Submission], labels: Mapping[str, Labels]
) -> dict[str, dict[str, float]]:
    """For each figure: both sides' means over their seeds, their difference, and its 95% interval."""
    from amgn.data.bootstrap import differences  # Deferred, so that `evaluate` does not wait for NumPy.

    a, b = ([score_questions(run, labels) for run in side] for side in (first, second))
    means_a, means_b = (means([row for run in side for row in run]) for side in (a, b))
    return {
        key: {"a": means_a[key], "b": means_b[key], "difference": gap.mean, "low": gap.low, "high": gap.high}
        for key, gap in differences(a, b).items()
    }
