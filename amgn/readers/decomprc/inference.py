"""Answering: point, follow each likely route, and let the scorer pick."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from amgn.data.example import Example, Selection
from amgn.explain.explanation import Explanation, HeatMap
from amgn.features.tokens import PairEncoder, no_words
from amgn.readers.base import finite
from amgn.readers.decoding import assemble, span_probability
from amgn.readers.decomprc.config import DecompRCConfig
from amgn.readers.decomprc.core import Core, CoreOutput
from amgn.readers.decomprc.data import question_passage
from amgn.readers.decomprc.pointers import POINTERS, ROUTES, columns, point
from amgn.readers.decomprc.routes import BY_NAME, Ask, Outcome, Reading, follow
from amgn.readers.decomprc.scorer import RouteRow, Scorer, collate_routes, describe
from amgn.readers.passage import Passage, cite, count_dropped, read_passages

_NOTE = "The sub-questions of the route that scored best. Each arrow gives the probability of an answer."


class Attempt(NamedTuple):
    route: str
    outcome: Outcome
    row: RouteRow


@dataclass(frozen=True)
class Decomposer:
    core: Core
    encode: PairEncoder
    config: DecompRCConfig

    def _run(self, passages: Sequence[Passage], size: int) -> list[CoreOutput]:
        device = self.core.route.weight.device
        rows = read_passages(lambda batch: finite(*self.core.read(batch)), passages, size, device)
        return [CoreOutput(*row) for row in rows]

    def _read(self, size: int, asks: list[Ask]) -> list[list[Reading]]:
        """The single-hop reader, on each paragraph alone."""
        asked = [
            (n, passage)
            for n, ask in enumerate(asks)
            for index in ask.paragraphs
            if (passage := Passage(self.encode, ask.question, ask.example, index)).visible.any()
        ]
        readings: list[list[Reading]] = [[] for _ in asks]
        for (n, passage), found in zip(asked, self._run([p for _, p in asked], size), strict=True):
            span = passage.best_span(found.start, found.end, self.config.rules)
            prob, kinds = (
                span_probability(found.start, found.end, *span),
                found.answer_type.softmax(0).tolist(),
            )
            readings[n].append(Reading(passage.quote(*span), prob, kinds))
        return readings

    @torch.inference_mode()
    def attempts(self, asks: Sequence[Ask], size: int) -> list[list[Attempt]]:
        """For each question, the routes that gave an answer."""
        questions = [question_passage(self.encode, ask.question) for ask in asks]
        priors, tried = [], []
        for n, (ask, passage, found) in enumerate(
            zip(asks, questions, self._run(questions, size), strict=True)
        ):
            priors.append(dict(zip(ROUTES, found.route.softmax(0).tolist(), strict=True)))
            tried.append((n, "original", list[int]()))
            offsets = passage.encoded.offsets
            for route in (name for name in POINTERS if priors[n][name] > self.config.route_floor):
                if pointers := point(
                    route, ask.question, offsets, found.pointers[columns(route), : len(offsets)]
                ):
                    tried.append((n, route, pointers))

        routes = [BY_NAME[route](asks[n], pointers) for n, route, pointers in tried]
        outcomes: list[dict[str, Outcome]] = [{} for _ in asks]
        for (n, route, _), outcome in zip(tried, follow(routes, partial(self._read, size)), strict=True):
            if outcome:
                outcomes[n][route] = outcome
        return [
            [
                Attempt(route, found[route], describe(ask.question, route, prior[route], found))
                for route in found
            ]
            for ask, prior, found in zip(asks, priors, outcomes, strict=True)
        ]


@dataclass(frozen=True)
class DecompRCAnswerer:
    decomposer: Decomposer
    scorer: Scorer

    @torch.inference_mode()
    def __call__(
        self, examples: Sequence[Example], selections: Sequence[Selection], size: int
    ) -> list[Explanation]:
        asks = [Ask(e, e.question, s.paragraphs) for e, s in zip(examples, selections, strict=True)]
        return list(map(self._pick, asks, self.decomposer.attempts(asks, size)))

    def _pick(self, ask: Ask, attempts: Sequence[Attempt]) -> Explanation:
        example = ask.example
        if not attempts:
            raise no_words(example)
        batch = collate_routes([attempt.row for attempt in attempts], self.scorer.linear.weight.device)
        scores = finite(self.scorer(batch))[0].sigmoid().tolist()
        best = scores.index(max(scores))
        route, (answer, steps, operation), _ = attempts[best]

        passages = [Passage(self.decomposer.encode, ask.question, example, p) for p in ask.paragraphs]
        evidence = cite(example, ((step, step.weight or 0.0) for step in steps))
        answer = answer._replace(confidence=scores[best])
        prediction = assemble(example, answer, evidence, ask.paragraphs, count_dropped(passages))
        # A sub-question may be shorter than the question, and so reach further into a paragraph.
        seen = {
            p.index: {*p.seen(), *(e.sentence for e in evidence if e.paragraph == p.index)} for p in passages
        }
        names = [f"{attempt.route}: {attempt.outcome.answer.text}" for attempt in attempts]
        ranking = HeatMap(
            "Routes", "Each answer's score", names, ["Score"], [[s] for s in scores], {(best, 0)}
        )
        return Explanation(
            example,
            replace(prediction, chain=tuple(steps), route=f"{route}: {operation}" if operation else route),
            {(index, s): None for index, sentences in seen.items() for s in sorted(sentences)},
            [step for step in steps if step.text not in ("yes", "no")],
            _NOTE,
            lambda: [ranking],
        )
