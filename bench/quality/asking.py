"""`ask` on questions that come with one paragraph, as in SQuAD and BoolQ, which it must find among many."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from amgn import Collection, Pipeline
from amgn.data.example import Example, Paragraph
from amgn.prediction import Prediction
from amgn.utils.progress import progress
from bench.quality.figures import Figures, print_figures, question_figures


def _figures(example: Example, prediction: Prediction) -> Figures:
    assert example.labels
    scores = question_figures(example, prediction)
    figures = {key: scores[key] for key in ("answer EM", "answer F1", "right", "confidence")}
    if example.labels.is_unanswerable:
        return figures | {"unanswerable: not found": not prediction.found}
    figures |= {"answerable: right": scores["right"], "answerable: not found": not prediction.found}
    if prediction.found:
        figures["answered: cites one paragraph"] = len({e.paragraph for e in prediction.evidence}) == 1
    return figures


def ask_documents(
    models: Sequence[Path],
    examples: Sequence[Example],
    everything: Sequence[Example],
    precision: str,
    *,
    by_article: bool,
) -> None:
    """Ask each of `examples` over the paragraphs of `everything`, or over those that have its title."""

    def article(paragraph: Paragraph) -> str:
        return paragraph.title if by_article else ""

    articles: dict[str, dict[Paragraph, None]] = defaultdict(dict)
    for paragraph in (paragraph for example in everything for paragraph in example.paragraphs):
        articles[article(paragraph)][paragraph] = None

    @cache
    def collection(name: str) -> Collection:
        paragraphs = articles[name]
        return Collection.from_texts([p.sentences for p in paragraphs], titles=[p.title for p in paragraphs])

    first = None
    for model in models:
        pipeline = Pipeline.from_pretrained(model, precision=precision)
        asked = (
            collection(article(e.paragraphs[0])).example(e.question, hops=pipeline.hops) for e in examples
        )
        with progress("asking", len(examples)) as bar:
            rows = list(map(_figures, examples, pipeline.predict(asked, advance=bar.update, chains=False)))
        print_figures(str(model), rows, first)
        first = first or rows
