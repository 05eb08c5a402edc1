"""A record in the layout of HotpotQA, 2WikiMultihopQA, MuSiQue or FlashRAG -> a checked Example."""

import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from amgn.data.example import Convention, Example, Labels, Paragraph, is_blank, plain_spaces
from amgn.data.sentences import split_sentences
from amgn.errors import UserError

# Far above HotpotQA, whose questions reach about 650 characters and paragraphs 8,300.
MAX_QUESTION_CHARS = 10_000
MAX_PARAGRAPH_CHARS = 100_000
MAX_PARAGRAPHS = 1_000

Record = Mapping[str, Any]

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_MUSIQUE_TYPE = re.compile(r"\dhop")


def record_id(record: Record, position: int) -> str:
    for key in ("_id", "id"):
        if record.get(key) not in (None, ""):
            return str(record[key])
    return str(position)


def _flat(record: Record) -> Record:
    """FlashRAG keeps the data set's own fields under "metadata"."""
    inner = record.get("metadata")
    return (
        {**inner, **{k: v for k, v in record.items() if v is not None}}
        if isinstance(inner, Mapping)
        else record
    )


def _convention(record: Record) -> Convention:
    if record.get("context") is None and record.get("paragraphs") is not None:
        return "musique"
    return "hotpotqa" if record.get("evidences") is None else "2wiki"


def _field(record: Record, name: str) -> Any:
    if record.get(name) is None:
        raise UserError(f'"{name}" is missing')
    return record[name]


def _texts(value: Any, name: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(text, str) for text in value):
        raise UserError(f'"{name}" must be a list of texts, got {value!r:.80}')
    return tuple(value)


def whole(value: Any) -> int | None:
    """3, or the 3.0 that pandas makes of it."""
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    return int(value) if is_number and -(2**53) < value < 2**53 and value == int(value) else None


def _rows(value: Any, name: str, keys: tuple[str, ...]) -> list[tuple[Any, Any]]:
    """(title, x) from the official [[title, x], ...], from columns, or from objects. `keys` are x's names."""

    def pair(item: Any) -> Any:
        if isinstance(item, Mapping):
            return next(((item.get("title"), item[key]) for key in keys if key in item), None)
        return item if isinstance(item, list | tuple) and len(item) == 2 else None

    if isinstance(value, Mapping):
        columns = pair(value)
        if columns and all(isinstance(column, list) for column in columns):
            if len(columns[0]) != len(columns[1]):
                raise UserError(f'"{name}" has {len(columns[0])} titles for {len(columns[1])} {keys[0]}')
            return list(zip(*columns, strict=True))
    elif isinstance(value, list | tuple) and all(rows := list(map(pair, value))):
        return list(map(tuple, rows))
    raise UserError(f'"{name}" must be a list of [title, {keys[0]}] pairs, or lists "title" and "{keys[0]}"')


def parse_facts(value: Any, name: str) -> tuple[tuple[str, int], ...]:
    facts = _rows(value, name, ("sent_id",))
    for title, index in facts:
        if not isinstance(title, str) or whole(index) is None:
            raise UserError(f'"{name}" must pair a title with a whole number, got {[title, index]!r:.80}')
    return tuple((title, int(index)) for title, index in facts)


def _numbered(record: Record) -> dict[int, Record]:
    """MuSiQue's paragraphs by their "idx"."""
    items = record["paragraphs"]
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise UserError('"paragraphs" must be a list of objects with "idx", "title" and "paragraph_text"')
    numbers = [item.get("idx", position) for position, item in enumerate(items)]
    if None in map(whole, numbers) or len(set(numbers)) < len(numbers):
        raise UserError('each of "paragraphs" must have its own whole number as "idx"')
    return dict(zip(map(int, numbers), items, strict=True))


def parse_labels(record: Record) -> Labels:
    record = _flat(record)
    convention, kind = _convention(record), record.get("type")
    accepted = _texts(record.get("golden_answers") or (), "golden_answers")
    answer = accepted[0] if accepted else _field(record, "answer")
    if not isinstance(answer, str):
        raise UserError(f'"answer" must be text, got {answer!r:.80}')
    aliases = accepted[1:] + _texts(record.get("answer_aliases") or (), "answer_aliases")
    if convention != "musique":
        facts = parse_facts(_field(record, "supporting_facts"), "supporting_facts")
        return Labels(answer, facts, str(kind) if kind else None, aliases, convention)
    if record.get("answerable") is False:
        raise UserError("it is marked unanswerable. Use MuSiQue-Ans: amgn always gives an answer.")
    marks = {number: _field(item, "is_supporting") for number, item in _numbered(record).items()}
    if any(mark not in (True, False) for mark in marks.values()):
        raise UserError('"is_supporting" must be true or false')
    hops = _MUSIQUE_TYPE.match(record_id(record, 0))
    numbers = tuple(number for number, mark in marks.items() if mark)
    return Labels(answer, numbers, hops[0] if hops else None, aliases, convention)


def _paragraph(title: Any, sentences: Any) -> Paragraph:
    if not isinstance(title, str):
        raise UserError(f"a paragraph's title must be text, got {title!r:.80}")
    if not isinstance(sentences, list | tuple) or not all(isinstance(s, str) for s in sentences):
        raise UserError(f"paragraph {title!r:.80} must be a list of sentences, got {sentences!r:.80}")
    if len(title) + sum(map(len, sentences)) > MAX_PARAGRAPH_CHARS:
        raise UserError(f"paragraph {title!r:.80} is over the limit of {MAX_PARAGRAPH_CHARS:,} characters")
    if not all(text.isascii() or not _HALF_CHARACTER.search(text) for text in (title, *sentences)):
        raise UserError(f"paragraph {title!r:.80} is not valid Unicode text")
    return Paragraph(title, tuple(sentences))


def _unsplit_paragraph(number: int, item: Record) -> Paragraph:
    text = _field(item, "paragraph_text")
    if not isinstance(text, str):
        raise UserError(f'"paragraph_text" must be text, got {text!r:.80}')
    title = _paragraph(item.get("title"), [text]).title
    return Paragraph(title, tuple(split_sentences(text)), number)


def parse_question(question: Any) -> str:
    if not isinstance(question, str) or is_blank(question):
        raise UserError(f'"question" must be text that is not blank, got {question!r:.80}')
    if len(question) > MAX_QUESTION_CHARS:
        raise UserError(f'"question" is over the limit of {MAX_QUESTION_CHARS:,} characters')
    if _HALF_CHARACTER.search(question):
        raise UserError('"question" is not valid Unicode text')
    return plain_spaces(question).strip()


def parse_unlabelled(id: str, record: Record) -> Example:
    record = _flat(record)
    question, convention = parse_question(_field(record, "question")), _convention(record)
    rows: list[tuple[Any, Any]]
    if convention == "musique":
        name, rows = "paragraphs", list(_numbered(record).items())
    else:
        name, rows = "context", _rows(_field(record, "context"), "context", ("sentences", "content"))
    if len(rows) > MAX_PARAGRAPHS:
        raise UserError(f'"{name}" is over the limit of {MAX_PARAGRAPHS:,} paragraphs')
    paragraphs = tuple(
        _unsplit_paragraph(*row) if convention == "musique" else _paragraph(*row) for row in rows
    )
    example = Example(id, question, paragraphs, convention=convention)
    if not example.readable():
        raise UserError(f'"{name}" holds no sentence to answer from')
    return example


def parse_labelled(id: str, record: Record) -> Example:
    return replace(parse_unlabelled(id, record), labels=parse_labels(record))
