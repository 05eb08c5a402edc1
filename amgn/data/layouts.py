"""The layouts in which data sets keep a question's paragraphs and labels. A new one is a row of `LAYOUTS`."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote

from amgn.data.cells import holds_structure
from amgn.data.example import Convention, Fact
from amgn.data.fields import (
    Record,
    field,
    first_key,
    nested,
    objects,
    parse_facts,
    texts,
    titled,
    truth,
    whole,
)
from amgn.errors import UserError
from amgn.text.words import squeezed

_PASSAGE = re.compile(r"^[^\S\n]*Passage[^\S\n]\d+:[^\S\n]*\n", re.MULTILINE)


class Prose(NamedTuple):
    """A paragraph's text that is yet to be split into sentences."""

    text: Any
    number: int | None = None  # Where whole paragraphs are cited.


Paragraphs = list[tuple[Any, Any]]  # Unchecked titles, each with a list of sentences or with `Prose`.


def _split_context(record: Record) -> Paragraphs:
    if record.get("context") is None:
        raise UserError(
            'it has no paragraphs to answer from: none of "context", "paragraphs", "contexts" or "passage". '
            "To search for them, use `amgn predict --corpus`."
        )
    return titled(nested(record, "context"), "context", ("sentences", "content"))


def _sentence_facts(record: Record) -> tuple[Fact, ...]:
    value = nested(record, "supporting_facts")
    return () if value is None else parse_facts(value, "supporting_facts")


def _numbered(record: Record) -> dict[int, Record]:
    """MuSiQue's paragraphs by their "idx", from wherever the record keeps them."""
    name = first_key(record, ("paragraphs", "contexts", "question_decomposition"))
    items = objects(nested(record, name), name)
    if name == "question_decomposition":  # Two steps may rest on one paragraph.
        found = objects([field(step, "support_paragraph") for step in items], "support_paragraph")
        items = list({repr(item): item for item in found}.values())
    numbers = [position if item.get("idx") is None else item["idx"] for position, item in enumerate(items)]
    if None in map(whole, numbers) or len(set(numbers)) < len(numbers):
        raise UserError(f'each of "{name}" must have its own whole number as "idx"')
    return dict(zip(map(int, numbers), items, strict=True))


def _marked_paragraphs(record: Record) -> Paragraphs:
    return [
        (item.get("title"), Prose(field(item, first_key(item, ("paragraph_text", "text"))), number))
        for number, item in _numbered(record).items()
    ]


def _marked_facts(record: Record) -> tuple[Fact, ...]:
    if truth(record.get("answerable")) is False:
        raise UserError("it is marked unanswerable. Use MuSiQue-Ans: amgn always gives an answer.")
    marks = {number: item.get("is_supporting") for number, item in _numbered(record).items()}
    if all(mark is None for mark in marks.values()):
        return ()
    if any(mark not in (True, False) for mark in marks.values()):
        raise UserError('"is_supporting" must be true or false')
    return tuple(number for number, mark in marks.items() if mark)


def _headed_passages(record: Record) -> Paragraphs:
    """Each passage is a line "Passage N:", a line with its title, and its text."""
    before, *passages = _PASSAGE.split(record["context"])
    parts = (passage.strip().partition("\n") for passage in passages)
    found = [(title.strip(), Prose(text)) if text else ("", Prose(title)) for title, _, text in parts]
    return [("", Prose(before)), *found] if before.strip() else found


def _squad_paragraph(record: Record) -> Paragraphs:
    """Its titles are spelt as in Wikipedia's addresses."""
    return [(unquote(str(record.get("title") or "")).replace("_", " "), Prose(record["context"]))]


def _one_passage(record: Record) -> Paragraphs:
    return [(str(record.get("title") or ""), Prose(record["passage"]))]


def _kilt_paragraphs(record: Record) -> NoReturn:
    raise UserError(
        'it has no "context", as in KILT\'s layout, which holds no paragraphs to answer from. Use a file '
        "that has them, such as HotpotQA's distractor split, or `amgn predict --corpus`."
    )


def _answer_texts(record: Record, name: str) -> tuple[str, ...]:
    """From a text, a number, a list of texts, or SQuAD's objects with a "text"."""
    value = record[name]
    if isinstance(value, str) and value.endswith(("]", "}")):
        value = nested(record, name)
    if isinstance(value, str):
        return (value,)
    if isinstance(value, bool):
        return ("yes" if value else "no",)
    if isinstance(value, Mapping):
        return texts(field(value, "text"), name)
    if isinstance(value, list | tuple):
        return texts([item.get("text") if isinstance(item, Mapping) else item for item in value], name)
    if not isinstance(value, int | float):
        raise UserError(f'"{name}" must be text, got {value!r:.80}')
    return (str(value if whole(value) is None else int(value)),)


def _answers(record: Record) -> tuple[str, ...]:
    names = ("golden_answers", "answer", "answers", "gold_ans", "reference", "possible_answers")
    for name in (name for name in names if record.get(name) is not None):
        if found := _answer_texts(record, name):
            return found + texts(nested(record, "answer_aliases") or (), "answer_aliases")
    raise UserError('"answer" is missing')


def _squad_answers(record: Record) -> tuple[str, ...]:
    """SQuAD 2 gives an empty list for a question that its paragraph does not answer."""
    if truth(record.get("is_impossible")):
        return ("",)
    return _answers(record) if record.get("answers") is None else _answer_texts(record, "answers") or ("",)


def _squad_occurrence(record: Record, answer: str) -> int | None:
    """Counted without white space and case, which reading and the labels do not keep."""
    given = nested(record, "answers")
    first = given[0] if isinstance(given, list | tuple) and given else given
    start = first.get("answer_start") if isinstance(first, Mapping) else None
    start = whole(start[0] if isinstance(start, list | tuple) and start else start)
    if start is None or not answer.strip() or not record["context"].startswith(answer, start):
        return None
    return squeezed(record["context"][:start]).count(squeezed(answer))


def _yes_or_no(record: Record) -> tuple[str, ...]:
    said = truth(record.get(first_key(record, ("answer", "label"))))
    return _answers(record) if said is None else ("yes" if said else "no",)


def _ircot_answers(record: Record) -> tuple[str, ...]:
    """Each object is one right answer: some spans, a number or a date."""
    found = []
    for item in objects(nested(record, "answers_objects"), "answers_objects"):
        date = item["date"] if isinstance(item.get("date"), Mapping) else {}
        parts = [item.get("number"), *(date.get(part) for part in ("day", "month", "year"))]
        found.append(" ".join(texts(item.get("spans") or [str(part) for part in parts if part], "spans")))
    return tuple(filter(None, found)) or _answers(record)


def _kilt_answers(record: Record) -> tuple[str, ...]:
    outputs = objects(nested(record, "output"), "output")
    return texts([item["answer"] for item in outputs if item.get("answer")], "answer") or _answers(record)


class Layout(NamedTuple):
    name: str
    has: tuple[str, ...]  # A record is of the first layout whose keys it has; `PROSE` counts as one.
    convention: Convention
    paragraphs: Callable[[Record], Paragraphs] = _split_context
    answers: Callable[[Record], tuple[str, ...]] = _answers  # The answer, then its aliases.
    facts: Callable[[Record], tuple[Fact, ...]] = _sentence_facts
    occurrence: Callable[[Record, str], int | None] = lambda record, answer: None  # See `Labels`.


PROSE = "context as prose"  # In place of "context", which stands for a list of paragraphs.
_WHOLE_PARAGRAPHS: dict[str, Any] = {"paragraphs": _marked_paragraphs, "facts": _marked_facts}

LAYOUTS = (
    Layout("2WikiMultihopQA", ("context", "evidences"), "2wiki"),
    Layout("HotpotQA", ("context",), "hotpotqa"),
    Layout("LongBench", (PROSE, "input"), "longbench", _headed_passages),
    Layout("SQuAD", (PROSE,), "squad", _squad_paragraph, _squad_answers, occurrence=_squad_occurrence),
    Layout("MuSiQue, HippoRAG", ("paragraphs",), "musique", **_WHOLE_PARAGRAPHS),
    Layout("IRCoT", ("contexts", "answers_objects"), "musique", answers=_ircot_answers, **_WHOLE_PARAGRAPHS),
    Layout("HippoRAG", ("contexts",), "musique", **_WHOLE_PARAGRAPHS),
    Layout("FlashRAG's MuSiQue", ("question_decomposition",), "musique", **_WHOLE_PARAGRAPHS),
    Layout("BoolQ", ("passage",), "hotpotqa", _one_passage, _yes_or_no),
    Layout("KILT", ("input", "output"), "hotpotqa", _kilt_paragraphs, _kilt_answers),
    Layout("KILT's test files", ("input",), "hotpotqa", _kilt_paragraphs),
    Layout("2WikiMultihopQA's labels alone", ("evidences",), "2wiki"),
    Layout("labels alone", (), "hotpotqa"),
)


def layout_of(record: Record) -> Layout:
    keys = {key for key, value in record.items() if value is not None}
    context = record.get("context")
    # Supporting facts number the sentences of titled paragraphs, so beside them prose is a mistake.
    if isinstance(context, str) and not holds_structure(context) and "supporting_facts" not in keys:
        keys = keys - {"context"} | {PROSE}
    return next(layout for layout in LAYOUTS if keys.issuperset(layout.has))
