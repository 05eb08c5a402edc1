"""Scores with bootstrap intervals, for one model or for several that share a selector.

python -m bench.quality DEV --skip 500 [MODEL...] [--pooled | --corpus INDEX | --ask article | --ask file]
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors.numpy import load_file

from amgn import Collection, Pipeline
from amgn.data.example import Example
from amgn.data.files import read
from amgn.data.records import parse_labelled
from amgn.errors import UserError, exit_on_user_error
from amgn.explain.explanation import Explanation
from amgn.pipeline import windows
from amgn.readers.amgn import chain
from amgn.retrieval.passages import PassageParagraph
from amgn.saving import checkpoint
from amgn.saving.locate import PACKAGED, STARTER
from amgn.utils.progress import progress
from bench.quality import pooled
from bench.quality.asking import ask_documents
from bench.quality.chains import chain_figures
from bench.quality.figures import Figures, print_figures, question_figures
from bench.quality.fullwiki import score_fullwiki


def _figures(example: Example, shown: Explanation) -> Figures:
    figures = question_figures(example, shown.prediction)
    if (
        example.has_facts
        and shown.prediction.found
        and isinstance(shown, chain.GraphExplanation)
        and shown.attention
    ):
        figures |= chain_figures(example, shown)
    return figures


def _selector(model: Path) -> dict[str, bytes]:
    weights = load_file(model / checkpoint.WEIGHTS)
    return {name: value.tobytes() for name, value in weights.items() if name.startswith("selector.")}


def compare(models: Sequence[Path], examples: Sequence[Example], precision: str) -> None:
    pipelines = [Pipeline.from_pretrained(model, precision=precision) for model in models]
    for model in models[1:]:
        if _selector(model) != _selector(models[0]):
            raise UserError(f"{model} has another selector than {models[0]}. Train it with selector_from.")
    rows: list[list[Figures]] = [[] for _ in models]
    selecting, reading = 0.0, [0.0] * len(models)
    abstain = any(example.labels and example.labels.is_unanswerable for example in examples)  # As `predict`.
    for pipeline in pipelines:
        pipeline.explain(examples[:1])  # A first call pays for imports and allocation.
    with progress("scoring", len(examples)) as bar:
        # The readers take turns on each window, so that their times share the machine's moods.
        for window in windows(examples, 8):
            started = time.perf_counter()
            selections = {pipelines[0].config.selector: pipelines[0].select(window)}
            selecting += time.perf_counter() - started
            for n, pipeline in enumerate(pipelines):
                if pipeline.config.selector not in selections:  # The same weights, with another top_k.
                    selections[pipeline.config.selector] = pipeline.select(window)
                started = time.perf_counter()
                explanations = pipeline.explain(window, selections[pipeline.config.selector], abstain=abstain)
                reading[n] += time.perf_counter() - started
                rows[n] += map(_figures, window, explanations)
            bar.update(len(window))
    print(f"the selector: {selecting / len(examples):.3f} s per question")
    for model, found, seconds in zip(models, rows, reading, strict=True):
        print_figures(str(model), found, None if found is rows[0] else rows[0])
        print(f"  the reader: {seconds / len(examples):.3f} s per question")


def ask_pooled(
    model: Path, examples: Sequence[Example], everything: Sequence[Example], precision: str
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paragraphs = pooled.pool(everything)
        pooled.write_markdown(paragraphs, Path(folder))
        collection = Collection.read(folder)
    pipeline = Pipeline.from_pretrained(model, precision=precision)
    asked = [collection.example(example.question, hops=pipeline.hops) for example in examples]
    rows = []
    with progress("asking", len(examples)) as bar:
        predictions = pipeline.predict(asked, advance=bar.update, abstain=False)
        for example, candidates, prediction in zip(examples, asked, predictions, strict=True):
            # The prediction's indices are into the candidates.
            scores = question_figures(replace(candidates, labels=example.labels), prediction)
            gold = {example.paragraphs[i].display_title for i in example.gold()}
            rows.append({key: scores[key] for key in ("answer EM", "answer F1", "right", "confidence")})
            if example.has_facts:
                # A passage's title also has the name of its file.
                titles = [
                    p.passage.headings[0] for p in candidates.paragraphs if isinstance(p, PassageParagraph)
                ]
                rows[-1]["gold titles among the candidates"] = gold <= set(titles)
                rows[-1]["gold titles selected"] = gold <= {titles[i] for i in prediction.paragraph_indices}
    print_figures(f"{model}, over {len(paragraphs):,} paragraphs", rows)


def _model(name: str) -> Path:
    return PACKAGED.get(name) or Path(name)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="labelled questions")
    parser.add_argument(
        "models", nargs="*", type=_model, default=[STARTER], help="folders, @starter or @fast"
    )
    parser.add_argument("--skip", type=int, default=0, help="leave out the first N questions")
    parser.add_argument("--limit", type=int, help="and score only the next N")
    parser.add_argument("--precision", default="auto")
    setting = parser.add_mutually_exclusive_group()
    setting.add_argument("--pooled", action="store_true", help="ask over the paragraphs of the whole file")
    setting.add_argument(
        "--corpus", type=Path, help="search this index, and compare with the given paragraphs"
    )
    setting.add_argument(
        "--ask",
        choices=("article", "file"),
        help="ask one-paragraph questions over their article, or the file",
    )
    parser.add_argument("--every", type=int, default=1, help="score only every Nth of those questions")
    args = parser.parse_intermixed_args(arguments)
    with exit_on_user_error():
        everything = list(read(args.data, parse_labelled))
        examples = everything[args.skip :][: args.limit][:: max(args.every, 1)]
        if not examples:
            raise UserError(f"{args.data} has only {len(everything):,} questions")
        if args.corpus:
            score_fullwiki(args.models, examples, args.corpus, args.precision)
        elif args.ask:
            ask_documents(args.models, examples, everything, args.precision, by_article=args.ask == "article")
        elif args.pooled:
            for model in args.models:
                ask_pooled(model, examples, everything, args.precision)
        else:
            compare(args.models, examples, args.precision)
