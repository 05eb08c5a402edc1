"""One question with its paragraphs, and the checks that make one from a record."""

import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from amgn.errors import UserError

# Far above HotpotQA, whose questions reach about 650 characters and paragraphs 8,300.
MAX_QUESTION_CHARS = 10_000
MAX_PARAGRAPH_CHARS = 100_000
MAX_PARAGRAPHS = 1_000

Fact = tuple[str, int]  # A paragraph's title as the file spells it, and a sentence's index.

_WHITESPACE = re.compile(r"\s")
_VISIBLE = re.compile(r"[^\s\x00-\x1f\xad\u200b-\u200f\u2060\ufeff]")


def plain_spaces(text: str) -> str:
    """The same offsets, with all white space plain: no-break spaces give HotpotQA's distractors away."""
    return _WHITESPACE.sub(" ", text)


def is_blank(text: str) -> bool:
    return _VISIBLE.search(text) is None


@dataclass(frozen=True)
class Paragraph:
    title: str
    sentences: tuple[str, ...]

    @property
    def display_title(self) -> str:
        return html.unescape(self.title).strip()

    @property
    def is_blank(self) -> bool:
        return all(map(is_blank, self.sentences))

    def layout(self) -> tuple[str, dict[int, tuple[int, int]]]:
        """The text "title: sentences", and the character span of each non-blank sentence by its index."""
        text = f"{self.display_title}:" if self.display_title else ""
        spans = {}
        for index, sentence in enumerate(self.sentences):
            if not is_blank(sentence):
                text += " " if text else ""
                spans[index] = (len(text), len(text) + len(sentence.strip()))
                text += sentence.strip()
        return text, spans


@dataclass(frozen=True)
class Labels:
    answer: str
    facts: tuple[Fact, ...]
    type: str | None = None


@dataclass(frozen=True)
class Example:
    id: str
    question: str
    paragraphs: tuple[Paragraph, ...]
    labels: Labels | None = None

    def readable(self) -> list[int]:
        """Indices of the paragraphs that hold a sentence."""
        return [i for i, paragraph in enumerate(self.paragraphs) if not paragraph.is_blank]

    def gold(self) -> list[int]:
        """Indices of the readable paragraphs that a supporting fact names."""
        titles = {title for title, _ in self.labels.facts} if self.labels else set()
        return [i for i in self.readable() if self.paragraphs[i].title in titles]

    def distractors(self) -> list[int]:
        gold = set(self.gold())
        return [i for i in self.readable() if i not in gold]


def record_id(record: Mapping[str, Any], position: int) -> str:
    for key in ("_id", "id"):
        if record.get(key) not in (None, ""):
            return str(record[key])
    return str(position)


def _field(record: Mapping[str, Any], name: str) -> Any:
    if record.get(name) is None:
        raise UserError(f'"{name}" is missing')
    return record[name]


def _pairs(value: Any, name: str, second: str) -> list[tuple[Any, Any]]:
    """Rows from the official [[title, x], ...] or the hub's {"title": [...], second: [...]}."""
    if isinstance(value, Mapping):
        columns = value.get("title"), value.get(second)
        if all(isinstance(column, list) for column in columns):
            if len(value["title"]) != len(value[second]):
                raise UserError(
                    f'"{name}" has {len(value["title"])} titles for {len(value[second])} {second}'
                )
            return list(zip(value["title"], value[second], strict=True))
    elif isinstance(value, list | tuple) and all(isinstance(v, list | tuple) and len(v) == 2 for v in value):
        return [(v[0], v[1]) for v in value]
    raise UserError(f'"{name}" must be a list of [title, {second}] pairs, or lists "title" and "{second}"')


def parse_facts(value: Any, name: str) -> tuple[Fact, ...]:
    facts = _pairs(value, name, "sent_id")
    for title, index in facts:
        if not isinstance(title, str) or type(index) is not int:
            raise UserError(f'"{name}" must pair a title with a whole number, got {[title, index]!r:.80}')
    return tuple(facts)


def parse_labels(record: Mapping[str, Any]) -> Labels:
    answer = _field(record, "answer")
    if not isinstance(answer, str):
        raise UserError(f'"answer" must be text, got {answer!r:.80}')
    facts = parse_facts(_field(record, "supporting_facts"), "supporting_facts")
    return Labels(answer, facts, str(record["type"]) if record.get("type") else None)


def _paragraph(title: Any, sentences: Any) -> Paragraph:
    if not isinstance(title, str):
        raise UserError(f"a paragraph's title must be text, got {title!r:.80}")
    if not isinstance(sentences, list | tuple) or not all(isinstance(s, str) for s in sentences):
        raise UserError(f"paragraph {title!r:.80} must be a list of sentences, got {sentences!r:.80}")
    if len(title) + sum(map(len, sentences)) > MAX_PARAGRAPH_CHARS:
        raise UserError(f"paragraph {title!r:.80} is over the limit of {MAX_PARAGRAPH_CHARS:,} characters")
    return Paragraph(title, tuple(sentences))


def parse_unlabelled(id: str, record: Mapping[str, Any]) -> Example:
    question = _field(record, "question")
    if not isinstance(question, str) or is_blank(question):
        raise UserError(f'"question" must be text that is not blank, got {question!r:.80}')
    if len(question) > MAX_QUESTION_CHARS:
        raise UserError(f'"question" is over the limit of {MAX_QUESTION_CHARS:,} characters')
    rows = _pairs(_field(record, "context"), "context", "sentences")
    if len(rows) > MAX_PARAGRAPHS:
        raise UserError(f'"context" is over the limit of {MAX_PARAGRAPHS:,} paragraphs')
    example = Example(id, plain_spaces(question).strip(), tuple(_paragraph(*row) for row in rows))
    if not example.readable():
        raise UserError('"context" holds no sentence to answer from')
    return example


def parse_labelled(id: str, record: Mapping[str, Any]) -> Example:
    example = parse_unlabelled(id, record)
    return Example(id, example.question, example.paragraphs, parse_labels(record))
