"""Scores with a saved index in place of each question's own paragraphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from amgn import Collection, Pipeline
from amgn.data.example import Example
from amgn.errors import UserError
from amgn.pipeline import windows
from amgn.utils.progress import progress
from bench.quality.figures import Figures, print_figures, question_figures

_ONE_ROUND = 50


def _rows(
    pipeline: Pipeline, examples: Sequence[Example], find: Callable[[Example], Example]
) -> list[Figures]:
    rows = []
    with progress("scoring", len(examples)) as bar:
        for window in windows(map(find, examples), 8):
            for asked, shown in zip(window, pipeline.explain(window, chains=False), strict=True):
                # CogQA adds to the paragraphs that it was given.
                figures = question_figures(replace(shown.example, labels=asked.labels), shown.prediction)
                rows.append(figures | {"gold among the candidates": asked.is_covered_by(asked.readable())})
            bar.update(len(window))
    return rows


def score_fullwiki(
    models: Sequence[Path], examples: Sequence[Example], index: Path, precision: str, *, one_round: bool
) -> None:
    """On the questions whose gold paragraphs are all in the corpus, beside the distractor setting."""
    collection = Collection.open(index)
    titles = {passage.cited_as[0] for passage in collection if passage.cited_as}
    examples = [e for e in examples if e.has_facts and all(e.paragraphs[i].title in titles for i in e.gold())]
    if not examples:
        raise UserError(f"{index} has the gold paragraphs of none of the questions")

    def bm25(example: Example) -> Example:
        return replace(
            example, paragraphs=tuple(collection.bm25(example.question, _ONE_ROUND)), retrieved=True
        )

    for model in models:
        pipeline = Pipeline.from_pretrained(model, precision=precision)
        distractor = _rows(pipeline, examples, lambda example: example)
        print_figures(f"{model}, distractor setting", distractor)
        searches: dict[str, Callable[[Example], Example]] = {
            f"{pipeline.hops} hops": partial(pipeline.retrieve, retriever=collection)
        }
        for name, find in (searches | {"one round of BM25": bm25} if one_round else searches).items():
            rows = _rows(pipeline, examples, find)
            print_figures(f"{model}, {name} over {len(collection):,} passages", rows, distractor)
