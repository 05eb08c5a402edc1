"""A record in any layout -> a checked Example."""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import repeat
from typing import Any

from amgn.data.example import Example, Labels, Paragraph
from amgn.data.fields import QUESTION_KEYS, Record, field, first_key, is_unicode, nested, record_id
from amgn.data.layouts import Layout, Prose, layout_of
from amgn.errors import UserError
from amgn.text.sentences import split_sentences
from amgn.text.words import is_blank, plain_spaces

# Far above HotpotQA, whose questions reach about 650 characters and paragraphs 8,300.
MAX_QUESTION_CHARS = 10_000
MAX_PARAGRAPH_CHARS = 100_000
MAX_PARAGRAPHS = 1_000

_MUSIQUE_TYPE = re.compile(r"\dhop")


def _flat(record: Record) -> Record:
    """FlashRAG keeps the data set's own fields under "metadata"."""
    inner = nested(record, "metadata")
    return (
        {**inner, **{k: v for k, v in record.items() if v is not None}}
        if isinstance(inner, Mapping)
        else record
    )


def parse_labels(record: Record) -> Labels:
    record = _flat(record)
    return _labels(record, layout_of(record))


def _labels(record: Record, layout: Layout) -> Labels:
    facts, kind = layout.facts(record), record.get("type")
    answer, *aliases = layout.answers(record)
    if layout.convention == "musique" and (hops := _MUSIQUE_TYPE.match(record_id(record, 0))):
        kind = hops[0]
    elif layout.convention == "squad" and not kind:
        kind = "answerable" if answer else "unanswerable"
    kind = str(kind).strip() if kind else None
    return Labels(answer, facts, kind, tuple(aliases), layout.convention, layout.occurrence(record, answer))


@lru_cache(maxsize=64)  # SQuAD asks several questions of each paragraph.
def _sentences(text: str) -> tuple[str, ...]:
    return tuple(split_sentences(text))


def _paragraph(title: Any, content: Any) -> Paragraph:
    if not isinstance(title, str):
        raise UserError(f"a paragraph's title must be text, got {title!r:.80}")
    if isinstance(content, Prose):
        if not isinstance(content.text, str):
            raise UserError(f"paragraph {title!r:.80} must be text, got {content.text!r:.80}")
        _check_text(title, content.text)
        return Paragraph(title, _sentences(content.text), content.number)
    if not isinstance(content, (list, tuple)) or not all(map(isinstance, content, repeat(str))):
        raise UserError(f"paragraph {title!r:.80} must be a list of sentences, got {content!r:.80}")
    _check_text(title, "".join(content))
    return Paragraph(title, tuple(content))


def _check_text(title: str, text: str) -> None:
    if len(title) + len(text) > MAX_PARAGRAPH_CHARS:
        raise UserError(f"paragraph {title!r:.80} is over the limit of {MAX_PARAGRAPH_CHARS:,} characters")
    if not (is_unicode(title) and is_unicode(text)):
        raise UserError(f"paragraph {title!r:.80} is not valid Unicode text")


def parse_question(question: Any) -> str:
    if not isinstance(question, str) or is_blank(question):
        raise UserError(f'"question" must be text that is not blank, got {question!r:.80}')
    if len(question) > MAX_QUESTION_CHARS:
        raise UserError(f'"question" is over the limit of {MAX_QUESTION_CHARS:,} characters')
    if not is_unicode(question):
        raise UserError('"question" is not valid Unicode text')
    return plain_spaces(question).strip()


def _question(record: Record) -> str:
    return parse_question(field(record, first_key(record, QUESTION_KEYS)))


def parse_question_alone(id: str, record: Record) -> Example:
    """An example with no paragraphs, which a search is to find."""
    record = _flat(record)
    return Example(id, _question(record), (), convention=layout_of(record).convention)


def _example(id: str, record: Record, *, labelled: bool, may_be_empty: bool = False) -> Example:
    record = _flat(record)
    question, layout = _question(record), layout_of(record)
    rows = layout.paragraphs(record)
    if len(rows) > MAX_PARAGRAPHS:
        raise UserError(f"it is over the limit of {MAX_PARAGRAPHS:,} paragraphs")
    paragraphs = tuple(_paragraph(*row) for row in rows)
    if not may_be_empty and all(paragraph.is_blank for paragraph in paragraphs):
        raise UserError("its paragraphs hold no sentence to answer from")
    return Example(id, question, paragraphs, _labels(record, layout) if labelled else None, layout.convention)


def parse_unlabelled(id: str, record: Record, *, may_be_empty: bool = False) -> Example:
    return _example(id, record, labelled=False, may_be_empty=may_be_empty)


def parse_labelled(id: str, record: Record) -> Example:
    return _example(id, record, labelled=True)
