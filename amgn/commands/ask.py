"""`amgn ask` and `amgn explain`: answers for a person to read."""

import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from amgn.data.example import Example, may_lack_answers
from amgn.data.files import read
from amgn.data.records import MAX_QUESTION_CHARS, parse_question, parse_unlabelled
from amgn.errors import UserError, printable
from amgn.explain import terminal
from amgn.features.features import report_dropped
from amgn.prediction import Prediction
from amgn.retrieval import Collection
from amgn.text.words import is_blank
from amgn.utils.atomic import refuse_to_replace, write_text
from amgn.utils.command import note
from amgn.utils.process import lasting_imports

if TYPE_CHECKING:
    from amgn.pipeline import Pipeline


def _load(model: str | None, precision: str) -> "Pipeline":
    with lasting_imports():
        from amgn.pipeline import Pipeline

    return Pipeline.from_pretrained(model, precision=precision)


def _refuse_to_replace_page(out: Path) -> None:
    from amgn.explain.page import is_page

    refuse_to_replace(out, "a page that amgn wrote", is_page)


def _answer(pipeline: "Pipeline", example: Example, page: Path | None, *, abstain: bool) -> Prediction:
    (explanation,) = pipeline.explain([example], abstain=abstain)
    if page:
        from amgn.explain.page import render

        write_text(page, render(explanation))
    if example.retrieved and any(explanation.prediction.dropped):
        note(report_dropped([explanation.prediction.dropped]))
    return explanation.prediction


def ask_one(
    question: str,
    documents: Sequence[Path],
    model: str | None,
    precision: str,
    page: Path | None,
    *,
    as_json: bool,
    abstain: bool,
) -> None:
    """Print the answer to one question, and write its page if one is named."""
    parse_question(question)
    if page:
        _refuse_to_replace_page(page)
    collection, pipeline = Collection.read(documents, note), _load(model, precision)
    prediction = _answer(pipeline, collection.example(question, hops=pipeline.hops), page, abstain=abstain)
    print(terminal.as_json(question, prediction) if as_json else terminal.as_text(prediction))


def _lines() -> Iterator[str]:
    """Those of standard input, as they come. Of one that is far too long, only the start is held."""
    if sys.stdin is None:
        raise UserError("standard input is closed")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape", newline=None)
    while line := sys.stdin.readline(MAX_QUESTION_CHARS + 2):
        if "\0" in line:
            raise UserError("standard input is not text in UTF-8. Convert it first.")
        rest = line
        while rest and not rest.endswith("\n"):
            rest = sys.stdin.readline(MAX_QUESTION_CHARS)
        yield line.removesuffix("\n").removeprefix("\ufeff")


def ask_each(
    documents: Sequence[Path], model: str | None, precision: str, *, as_json: bool, abstain: bool
) -> None:
    """Answer each line of standard input as it comes. A bad line is named, and the rest go on."""
    collection, pipeline = Collection.read(documents, note), _load(model, precision)
    refused = 0
    for number, question in enumerate(_lines(), 1):
        if is_blank(question):
            continue
        try:
            prediction = _answer(
                pipeline, collection.example(question, hops=pipeline.hops), None, abstain=abstain
            )
        except UserError as error:
            note(f"line {number}: {error}")
            refused += 1
            continue
        if as_json:
            print(terminal.as_json(question, prediction, indent=None), flush=True)
        else:
            print(f"> {printable(question)}\n{terminal.as_text(prediction)}\n", flush=True)
    if refused:
        raise UserError(f"{refused:,} of the questions could not be answered")


def explain_record(file: str, id: str, page: Path, model: str | None, precision: str) -> None:
    """Print the answer to one question of a data file, and write its page."""
    _refuse_to_replace_page(page)
    found = list(
        filter(None, read(file, lambda at, record: parse_unlabelled(at, record) if at == id else None))
    )
    if not found:
        raise UserError(f"{file} has no question with the id {id!r:.80}")
    pipeline = _load(model, precision)
    abstain = may_lack_answers(found[0].convention)  # As `predict` would.
    print(terminal.as_text(_answer(pipeline, found[0], page, abstain=abstain)))
