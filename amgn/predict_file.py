"""Predicting a whole data file, in a way that can be stopped and taken up again."""

import sys
from importlib.metadata import version
from pathlib import Path

from amgn.atomic import write_text
from amgn.data.dropped import report_dropped
from amgn.data.files import read
from amgn.data.gold import shared_convention
from amgn.data.records import parse_unlabelled
from amgn.data.submission import Submission
from amgn.errors import UserError
from amgn.journal import Entry, journal_for
from amgn.locate import digest_model, locate
from amgn.progress import progress


def predict_file(
    source: str, out: Path, model: str | None, *, precision: str, limit: int | None, batch_size: int
) -> None:
    # A first pass finds a bad record now, and not after an hour's work.
    convention = shared_convention(
        (e.convention for e in read(source, parse_unlabelled, limit=limit)), source
    )
    from amgn.pipeline import Pipeline, windows

    folder = locate(model)
    pipeline = Pipeline.from_pretrained(folder, precision=precision)
    with journal_for(out, f"{version('amgn')} {digest_model(folder)} {pipeline.precisions}") as journal:
        keys = {e.id: journal.key(e) for e in read(source, parse_unlabelled, limit=limit)}
        entries = {id: entry for id, key in keys.items() if (entry := journal.get(key))}
        if entries:
            print(f"resuming: {len(entries):,} of {len(keys):,} questions are finished", file=sys.stderr)
        waiting = (e for e in read(source, parse_unlabelled, limit=limit) if e.id not in entries)
        with progress("predicting", len(keys), done=len(entries)) as bar:
            try:
                for window in windows(waiting, batch_size):
                    for example, found in zip(window, pipeline.predict(window, batch_size), strict=True):
                        entries[found.id] = Entry(found.answer, found.supporting_facts, found.dropped)
                        journal.add(journal.key(example), entries[found.id])
                    journal.commit()
                    bar.update(len(window))
            except KeyboardInterrupt:
                print(
                    f"\nstopped after {bar.n:,} questions. The same command goes on from there.",
                    file=sys.stderr,
                )
                raise
        if keys.keys() != entries.keys():
            raise UserError(f"{source} changed while it was being read. Run the same command again.")
        answers = {id: entries[id].answer for id in keys}
        facts = {id: entries[id].supporting_facts for id in keys}
        write_text(out, Submission(answers, facts, convention).to_json())
    print(report_dropped(entry.dropped for entry in entries.values()), file=sys.stderr)
