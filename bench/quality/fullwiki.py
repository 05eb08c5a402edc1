"""Scores with a saved index in place of each question's own paragraphs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from amgn import Collection, Pipeline
from amgn.data.example import Example
from amgn.errors import UserError
from amgn.pipeline import windows
from amgn.utils.progress import progress
from bench.quality.figures import Figures, print_figures, question_figures

_ONE_ROUND = 50


def _rows(pipeline: Pipeline, examples: Sequence[Example]) -> list[Figures]:
    rows = []
    with progress("scoring", len(examples)) as bar:
        for window in windows(examples, 8):
            selections = pipeline.select(window)
            explanations = pipeline.explain(window, selections, chains=False, abstain=False)
            for asked, selection, shown in zip(window, selections, explanations, strict=True):
                # CogQA adds to the paragraphs that it was given.
                figures = question_figures(replace(shown.example, labels=asked.labels), shown.prediction)
                if asked.is_covered_by(selection.paragraphs):  # A second reading may have had fewer.
                    figures["gold paragraphs selected"] = True
                figures["gold among the candidates"] = asked.is_covered_by(asked.readable())
                figures["read beyond the candidates"] = max(shown.prediction.paragraph_indices) >= len(
                    asked.paragraphs
                )
                rows.append(figures)
            bar.update(len(window))
    return rows


def score_fullwiki(models: Sequence[Path], examples: Sequence[Example], index: Path, precision: str) -> None:
    """On the questions whose gold paragraphs are all in the corpus, beside the distractor setting."""
    collection = Collection.open(index)
    titles = {passage.cited_as[0] for passage in collection if passage.cited_as}
    examples = [e for e in examples if e.has_facts and all(e.paragraphs[i].title in titles for i in e.gold())]
    if not examples:
        raise UserError(f"{index} has the gold paragraphs of none of the questions")

    best = (replace(e, paragraphs=tuple(collection.search(e.question, _ONE_ROUND))) for e in examples)
    recall = sum(example.is_covered_by(example.readable()) for example in best) / len(examples)
    print(f"one round of BM25 has the gold paragraphs among its best {_ONE_ROUND} for {recall:.1%}")
    for model in models:
        pipeline = Pipeline.from_pretrained(model, precision=precision)
        distractor = _rows(pipeline, examples)
        print_figures(f"{model}, distractor setting", distractor)
        asked = [pipeline.retrieve(example, collection) for example in examples]
        name = f"{model}, {pipeline.hops} hops over {len(collection):,} passages"
        print_figures(name, _rows(pipeline, asked), distractor)
        print(f"  {sum(len(example.paragraphs) for example in asked) / len(asked):.1f} candidates on average")
