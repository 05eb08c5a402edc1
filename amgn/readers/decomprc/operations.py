"""The discrete operations that turn a comparison's two sub-answers into its answer."""

from difflib import SequenceMatcher

from amgn.data.metrics import answer_score
from amgn.readers.decomprc.plans import Plan
from amgn.text.quantities import date, number
from amgn.text.words import WORD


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
