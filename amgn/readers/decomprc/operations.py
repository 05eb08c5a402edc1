"""The discrete operations that turn a comparison's two sub-answers into its answer."""

import re
from difflib import SequenceMatcher

from amgn.data.metrics import answer_score
from amgn.readers.decomprc.plans import Plan
from amgn.text.mentions import MONTHS
from amgn.text.words import WORD

_SMALL_NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_SCALES = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
_NUMBER = re.compile(rf"(\d[\d,]*(?:\.\d+)?|\b(?:{'|'.join(_SMALL_NUMBERS)})\b)\s*({'|'.join(_SCALES)})?")


def date(text: str) -> tuple[float, ...] | None:
    """The year, then the month and the day as far as they are given."""
    if not (year := re.search(r"\b\d{3,4}\b", text)):
        return None
    if not (month := re.search("|".join(MONTHS), text)):
        return (int(year[0]),)
    day = re.search(r"\b\d{1,2}\b", text)
    return int(year[0]), MONTHS.index(month[0]) + 1, *([int(day[0])] if day else [])


def number(text: str) -> tuple[float, ...] | None:
    if not (found := _NUMBER.search(text.lower())):
        return None
    digits = found[1].replace(",", "")
    value = _SMALL_NUMBERS.index(digits) + 1 if digits in _SMALL_NUMBERS else float(digits)
    return (value * _SCALES.get(found[2], 1),)


def _say(truth: bool) -> str:
    return "yes" if truth else "no"


def judge(plan: Plan, first: float, second: float) -> tuple[str, float]:
    """A logical operation's answer and probability, from the probabilities that each sub-answer is yes."""
    if plan.operation == "which is true":
        probs = first * (1 - second), second * (1 - first)
        return plan.entities[probs[1] > probs[0]], max(probs) / sum(probs) if any(probs) else 0.5
    yes = first * second if plan.operation == "and" else 1 - (1 - first) * (1 - second)
    truths = first > 0.5, second > 0.5
    verdict = all(truths) if plan.operation == "and" else any(truths)
    return _say(verdict), yes if verdict else 1 - yes


def compare(plan: Plan, first: str, second: str) -> str | None:
    """Any other operation's answer, if the sub-answers decide it. An intersection is a part of `first`."""
    operation = plan.operation
    if operation == "intersection":
        words, others = (list(WORD.finditer(text)) for text in (first, second))
        matcher = SequenceMatcher(None, [w[0].lower() for w in words], [w[0].lower() for w in others])
        at, _, size = matcher.find_longest_match()
        common = first[words[at].start() : words[at + size - 1].end()] if size else ""
        return None if common.lower() in ("", "a", "an", "the", "and", "of") else common
    equality = operation in ("is equal", "is not equal")
    if equality and not plan.dated:
        return _say((answer_score(first, second).f1 >= 0.5) == (operation == "is equal"))
    left, right = map(date if plan.dated else number, (first, second))
    if left is None or right is None:
        return None
    if equality:
        return _say((left[0] == right[0]) == (operation == "is equal"))
    left, right = left[: len(right)], right[: len(left)]
    if left == right:
        return None
    holds = (left > right) == operation.endswith("greater")
    return plan.entities[not holds] if operation.startswith("which") else _say(holds)
