"""A record's fields, checked, in the forms that files give them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from amgn.data.cells import holds_structure, parse_cell
from amgn.errors import UserError

Record = Mapping[str, Any]

ID_KEYS = ("_id", "id", "question_id")
QUESTION_KEYS = ("question", "question_text", "input")

_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def first_key(record: Record, keys: tuple[str, ...]) -> str:
    """The first of `keys` that has a value, or else the very first."""
    for key in keys:
        if record.get(key) is not None:
            return key
    return keys[0]


def record_id(record: Record, position: int) -> str:
    for key in ID_KEYS:
        if (value := record.get(key)) not in (None, ""):
            return value if isinstance(value, str) else str(value if whole(value) is None else int(value))
    return str(position)


def field(record: Record, name: str) -> Any:
    if record.get(name) is None:
        raise UserError(f'"{name}" is missing')
    return record[name]


def nested(record: Record, name: str) -> Any:
    """A field's list or object, which a table may hold as text. None if there is no such field."""
    value = record.get(name)
    if not isinstance(value, str):
        return value
    try:
        return parse_cell(value) if holds_structure(value) else value
    except UserError as error:
        raise UserError(f'"{name}" holds a list or an object as text, but {error}') from None


def texts(value: Any, name: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(text, str) for text in value):
        raise UserError(f'"{name}" must be a list of texts, got {value!r:.80}')
    return tuple(value)


def is_unicode(text: str) -> bool:
    """JSON can spell half of a character, which no tokenizer takes."""
    return text.isascii() or not _HALF_CHARACTER.search(text)


def whole(value: Any) -> int | None:
    """3, or the 3.0 that pandas makes of it."""
    is_number = isinstance(value, (int, float, Decimal)) and not isinstance(value, bool)
    return int(value) if is_number and -(2**53) < value < 2**53 and value == int(value) else None


def truth(value: Any) -> bool | None:
    """True or false, as JSON, a CSV cell or a class label gives it. None for anything else."""
    return _TRUTHS.get(str(value).strip().lower())


def objects(value: Any, name: str) -> list[Record]:
    """A list of objects, from itself or from the object of lists that `datasets` makes of one."""
    if isinstance(value, Mapping) and all(isinstance(column, list) for column in value.values()):
        if len(set(map(len, value.values()))) > 1:
            raise UserError(f'the lists in "{name}" differ in length')
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if not isinstance(value, list) or not all(isinstance(item, Mapping) for item in value):
        raise UserError(f'"{name}" must be a list of objects, got {value!r:.80}')
    return value


def titled(value: Any, name: str, keys: tuple[str, ...]) -> list[tuple[Any, Any]]:
    """(title, x) from the official [[title, x], ...], from columns, or from objects. `keys` are x's names."""

    def pair(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return item if len(item) == 2 else None
        if isinstance(item, Mapping):
            return next(((item.get("title"), item[key]) for key in keys if key in item), None)
        return None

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
    facts = titled(value, name, ("sent_id",))
    for title, index in facts:
        if not isinstance(title, str) or whole(index) is None:
            raise UserError(f'"{name}" must pair a title with a whole number, got {[title, index]!r:.80}')
    return tuple((title, int(index)) for title, index in facts)
