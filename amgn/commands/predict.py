"""Predicting a whole data file, in a way that can be stopped and taken up again."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amgn import __version__
from amgn.data.example import Convention, Example, may_lack_answers
from amgn.data.files import read
from amgn.data.gold import shared_convention
from amgn.data.journal import Entry, Job, Journal, digest_question, hold_journal, journal_path
from amgn.data.records import parse_question_alone, parse_unlabelled
from amgn.data.submission import Submission, is_submission
from amgn.errors import UserError
from amgn.features.features import report_dropped
from amgn.saving.locate import digest_model, locate
from amgn.utils.atomic import refuse_to_replace, write_text
from amgn.utils.command import note
from amgn.utils.process import lasting_imports
from amgn.utils.progress import progress

if TYPE_CHECKING:
    from amgn.pipeline import Pipeline
    from amgn.retrieval import Collection

_KEPT_CHARS = 50_000_000  # HotpotQA's dev set fits. A larger file is read again, so that memory stays flat.


@dataclass(frozen=True)
class _Checked:
    digests: dict[str, str]  # Of each question, by id.
    convention: Convention
    examples: Iterable[Example]


def _check(source: str, limit: int | None, *, with_context: bool) -> _Checked:
    """A first pass finds a bad record now, and not after an hour's work."""
    parse: Any = partial(parse_unlabelled, may_be_empty=True) if with_context else parse_question_alone
    examples = partial(read, source, parse, limit=limit)
    digests, conventions, kept, size = {}, set(), [], 0
    for example in examples():
        digests[example.id] = digest_question(example)
        conventions.add(example.convention)
        size += len(example.question)
        size += sum(len(sentence) for paragraph in example.paragraphs for sentence in paragraph.sentences)
        if size <= _KEPT_CHARS:
            kept.append(example)
    whole = len(kept) == len(digests)
    return _Checked(digests, shared_convention(conventions, source), kept if whole else examples())


def _open(corpus: Path) -> "Collection":
    from amgn.retrieval import Collection

    return Collection.open(corpus, note)


def predict_file(
    source: str,
    out: Path,
    model: str | None,
    *,
    corpus: Path | None,
    precision: str,
    limit: int | None,
    batch_size: int,
    abstain: bool | None = None,
) -> None:
    """Write the predictions for `source` to `out`, reusing those that a stopped run finished."""
    collection = _open(corpus) if corpus else None
    checked = _check(source, limit, with_context=not corpus)
    refuse = partial(
        refuse_to_replace, out, "a prediction file", partial(is_submission, ids=checked.digests.keys())
    )
    refuse()
    with hold_journal(out) as database:
        with lasting_imports():
            from amgn.pipeline import Pipeline

        folder = locate(model)
        pipeline = Pipeline.from_pretrained(folder, precision=precision)
        maker = f"{__version__} {digest_model(folder)} {pipeline.precisions}"
        maker += f" {collection.edition}" if collection else ""
        abstain = may_lack_answers(checked.convention) if abstain is None else abstain
        maker += " abstaining" if abstain else ""
        journal = Journal(database, Job(maker, os.path.realpath(source), limit))
        entries = _predict(pipeline, checked, collection, journal, batch_size, abstain=abstain)
        if entries.keys() != checked.digests.keys():
            raise UserError(f"{source} changed while it was being read. Run the same command again.")
        answers = {id: entries[id].answer for id in checked.digests}
        # MuSiQue cites a question's own paragraphs by number, and a corpus has no such numbers.
        cites = not (corpus and checked.convention == "musique")
        facts = {id: entries[id].supporting_facts if cites else () for id in checked.digests}
        refuse()  # Something else may have been saved there meanwhile.
        write_text(out, Submission(answers, facts, checked.convention).to_json())
        if others := journal.finish(checked.digests.values()):
            print(f"{journal_path(out)} still keeps {others:,} answers of a stopped run", file=sys.stderr)
    print(report_dropped(entry.dropped for entry in entries.values() if entry.dropped), file=sys.stderr)
    if empty := [id for id, entry in entries.items() if not entry.dropped]:
        note(f"{len(empty):,} questions had no paragraph to read, such as {empty[0]!r:.80}")


def _predict(
    pipeline: "Pipeline",
    checked: _Checked,
    collection: "Collection | None",
    journal: Journal,
    batch_size: int,
    *,
    abstain: bool,
) -> dict[str, Entry]:
    from amgn.pipeline import windows

    total = len(checked.digests)
    entries = {id: entry for id, digest in checked.digests.items() if (entry := journal.get(digest))}
    if entries:
        print(f"resuming: {len(entries):,} of {total:,} questions are finished", file=sys.stderr)
    with progress("predicting", total, done=len(entries)) as bar:
        try:
            for window in windows((e for e in checked.examples if e.id not in entries), batch_size):
                asked = [pipeline.retrieve(e, collection) for e in window] if collection else window
                predictions = pipeline.predict(asked, batch_size, chains=False, abstain=abstain)
                for example, found in zip(window, predictions, strict=True):
                    entries[found.id] = Entry(found.answer, found.supporting_facts, found.dropped)
                    journal.add(digest_question(example), entries[found.id])
                journal.commit()
                bar.update(len(window))
        except KeyboardInterrupt:
            print(
                f"\nstopped after {bar.n:,} questions. The same command goes on from there.", file=sys.stderr
            )
            raise
    return entries
