"""The four ways to answer. Each yields the sub-questions that it needs read, and is sent their readings."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from amgn.data.example import Example
from amgn.data.metrics import answer_score
from amgn.features.features import ANSWER_TYPES
from amgn.features.question import paragraph_named
from amgn.prediction import Quote, Step
from amgn.readers.decoding import Answer
from amgn.readers.decomprc.operations import compare, judge
from amgn.readers.decomprc.plans import LOGICAL, plan
from amgn.readers.decomprc.pointers import bridge_question, bridged_question, intersection_questions


class Ask(NamedTuple):
    example: Example
    question: str
    paragraphs: Sequence[int]


class Reading(NamedTuple):
    """What the single-hop reader makes of one paragraph."""

    span: Quote
    probability: float
    kinds: Sequence[float]  # Of ANSWER_TYPES.

    @property
    def truth(self) -> float:
        _, yes, no = self.kinds
        return yes / (yes + no) if yes + no else 0.5


class Outcome(NamedTuple):
    answer: Answer
    steps: list[Step]
    operation: str | None = None


Route = Generator[list[Ask], list[list[Reading]], Outcome | None]


def _best(readings: Sequence[Reading]) -> Reading:
    return max(readings, key=lambda reading: reading.probability)


def _step(question: str, reading: Reading) -> Step:
    return Step(**vars(reading.span), kind="answer", weight=reading.probability, question=question)


def _whole(question: str, readings: Sequence[Reading]) -> tuple[Answer, Step]:
    """A span, or yes or no if the paragraphs together say so."""
    best = _best(readings)
    kinds = [sum(reading.kinds[k] for reading in readings) / len(readings) for k in range(len(ANSWER_TYPES))]
    if (kind := ANSWER_TYPES[kinds.index(max(kinds))]) == "span":
        return Answer(best.span.text, max(kinds) * best.probability, best.span), _step(question, best)
    return Answer(kind, max(kinds), None), replace(_step(question, best), text=kind, weight=max(kinds))


def original(ask: Ask, pointers: Sequence[int] = ()) -> Route:
    (readings,) = yield [ask]
    answer, step = _whole(ask.question, readings)
    return Outcome(answer, [step])


def bridge(ask: Ask, pointers: Sequence[int]) -> Route:
    first = bridge_question(ask.question, pointers)
    (readings,) = yield [ask._replace(question=first)]
    link = _best(readings)
    second = bridged_question(ask.question, pointers, link.span.text)
    (readings,) = yield [ask._replace(question=second)]
    answer, step = _whole(second, readings)
    return Outcome(answer, [_step(first, link), step])


def intersection(ask: Ask, pointers: Sequence[int]) -> Route:
    """The likeliest answer that both conditions give, in any paragraphs."""
    questions = intersection_questions(ask.question, pointers)
    left, right = yield [ask._replace(question=question) for question in questions]

    def merit(pair: Sequence[Reading]) -> float:
        one, other = pair
        return answer_score(one.span.text, other.span.text).f1 * (one.probability * other.probability) ** 0.5

    pair = max(product(left, right), key=merit)
    if not merit(pair):
        return None
    return Outcome(
        Answer(_best(pair).span.text, merit(pair), _best(pair).span), list(map(_step, questions, pair))
    )


def comparison(ask: Ask, pointers: Sequence[int]) -> Route:
    """Each sub-question reads its entity's paragraph, or all of them if no title names it."""
    planned = plan(ask.question, pointers)
    homes = [paragraph_named(entity, ask.example, ask.paragraphs) for entity in planned.entities]
    found = yield [
        Ask(ask.example, question, ask.paragraphs if home is None else [home])
        for question, home in zip(planned.questions, homes, strict=True)
    ]
    one, other = pair = list(map(_best, found))
    steps = list(map(_step, planned.questions, pair))
    if planned.operation in LOGICAL:
        steps = [
            replace(step, text="yes" if r.truth > 0.5 else "no", weight=max(r.truth, 1 - r.truth))
            for step, r in zip(steps, pair, strict=True)
        ]
        return Outcome(Answer(*judge(planned, one.truth, other.truth), None), steps, planned.operation)
    if (text := compare(planned, one.span.text, other.span.text)) is None:
        return None
    source = None
    if planned.operation == "intersection":
        source = replace(one.span, text=text, start=one.span.start + one.span.text.index(text))
    return Outcome(Answer(text, one.probability * other.probability, source), steps, planned.operation)


BY_NAME = {route.__name__: route for route in (original, bridge, intersection, comparison)}


def follow(routes: Sequence[Route], read: Callable[[list[Ask]], list[list[Reading]]]) -> list[Outcome | None]:
    """Run all routes in step, so that each round's sub-questions are read in one call."""
    waiting = {n: next(route) for n, route in enumerate(routes)}
    outcomes: list[Outcome | None] = [None] * len(routes)
    while waiting:
        readings = iter(read([ask for asks in waiting.values() for ask in asks]))
        for n in list(waiting):
            found = [next(readings) for _ in waiting.pop(n)]
            try:
                if all(found):  # Else the tokenizer finds no word in a sub-question's paragraphs.
                    waiting[n] = routes[n].send(found)
            except StopIteration as finished:
                outcomes[n] = finished.value
    return outcomes
