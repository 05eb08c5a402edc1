"""`amgn generate`: comparison questions for training, in HotpotQA's layout."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

from amgn.data.files import read
from amgn.data.records import parse_unlabelled
from amgn.errors import UserError
from amgn.utils.atomic import atomic_path, refuse_to_replace
from amgn.utils.command import note
from amgn_train.comparisons.questions import TOPICS, Question, generate
from amgn_train.comparisons.subjects import Subject, read_subject

_PROVENANCE = "model-labelled, by the rules of amgn generate"
_DISTRACTORS = 2


def _is_generated(path: Path) -> bool:
    with path.open("rb") as file:
        return _PROVENANCE.encode() in file.read(256)


def _subjects(sources: Sequence[str]) -> list[Subject]:
    """Each title's first paragraph that has a subject."""
    found: dict[str, Subject] = {}
    for source in sources:
        for example in read(source, parse_unlabelled, unique_ids=False):
            for paragraph in example.paragraphs:
                if paragraph.display_title not in found and (subject := read_subject(paragraph)):
                    found[paragraph.display_title] = subject
    return list(found.values())


def _facts(question: Question) -> Iterator[tuple[str, int]]:
    """Each side's sentence, after its paragraph's first if only that says whom it is about."""
    for subject, sentence in question.sides:
        if sentence and subject.name not in subject.sentences[sentence]:
            yield subject.paragraph.title, 0
        yield subject.paragraph.title, sentence


def _record(
    id: str, topic: str, question: Question, others: Sequence[Subject], random: Random
) -> dict[str, Any]:
    """Its distractors are drawn from `others`. A namesake of either side would make it ambiguous."""
    gold = [subject for subject, _ in question.sides]
    drawn = random.sample(others, min(len(others), 2 * _DISTRACTORS))
    context = gold + [s for s in drawn if s.name.casefold() not in question.text.casefold()][:_DISTRACTORS]
    random.shuffle(context)
    return {
        "provenance": _PROVENANCE,
        "_id": id,
        "type": "comparison",
        "topic": topic,
        "question": question.text,
        "answer": question.answer,
        "supporting_facts": list(_facts(question)),
        "context": [(subject.paragraph.title, subject.paragraph.sentences) for subject in context],
    }


def generate_file(sources: Sequence[str], out: Path, count: int, seed: int) -> None:
    """Write up to `count` questions about the paragraphs of some data files. A seed gives the same bytes."""
    refuse_to_replace(out, "a file that amgn generate wrote", _is_generated)
    subjects, random, topics = _subjects(sources), Random(seed), Counter[str]()
    by_kind = defaultdict(list)
    for subject in subjects:
        by_kind[subject.kind].append(subject)
    with atomic_path(out) as partial, partial.open("w", encoding="utf-8") as file:
        for number, (topic, question) in enumerate(islice(generate(subjects, random), count)):
            others = by_kind[random.choice(question.sides)[0].kind]
            record = _record(f"generated-{seed}-{number}", topic, question, others, random)
            file.write((",\n" if number else "[") + json.dumps(record))
            topics[topic] += 1
        if not topics:
            raise UserError(
                f"no question can be made from {', '.join(sources)}. It takes English paragraphs that "
                'open as an encyclopedia\'s do, such as "Ada Byron (born 1815) was an English writer."'
            )
        file.write("]\n")
    made = ", ".join(f"{topics[topic]:,} {topic}" for topic in TOPICS)
    note(f"wrote {topics.total():,} model-labelled questions: {made}")
    if topics.total() < count:
        note(f"note: these paragraphs give fewer than the {count:,} that were asked for")
