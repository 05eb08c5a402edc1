"""Values that hold many records: SQuAD's articles, and a table that pandas wrote as one JSON object."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from amgn.data.fields import QUESTION_KEYS, Record, first_key, objects
from amgn.errors import UserError


def _question(record: Record) -> Any:
    return record.get(first_key(record, QUESTION_KEYS))


def _is_article(record: Record) -> bool:
    items = record.get("paragraphs")
    return isinstance(items, list) and any(isinstance(item, Mapping) and "qas" in item for item in items[:1])


def _children(record: Record, name: str) -> Iterator[Record]:
    """The objects under `name`, each with the other fields of their parent."""
    shared = {key: record[key] for key in ("title", "context") if key in record}
    return ({**shared, **item} for item in objects(record[name], name))


def _is_table(record: Record, column_type: type) -> bool:
    return bool(_question(record)) and all(isinstance(column, column_type) for column in record.values())


def _rows_by_column(record: Record) -> Iterable[Record]:
    """{column: {row: value}}. A row's label is its id, unless a column gives one."""
    rows: dict[str, dict[str, Any]] = {}
    for name, column in record.items():
        for label, value in column.items():
            rows.setdefault(label, {"question_id": label})[name] = value
    return rows.values()


def _is_by_row(record: Record) -> bool:
    return bool(record) and all(isinstance(row, Mapping) and _question(row) for row in record.values())


def _split_rows(record: Record) -> Iterator[Record]:
    """{"columns": [name], "data": [[value]]}"""
    names = list(map(str, record["columns"]))
    for row in record["data"]:
        if not isinstance(row, list) or len(row) != len(names):
            raise UserError(f'each row of "data" must hold a value for each of the {len(names)} "columns"')
        yield dict(zip(names, row, strict=True))


def _has_lists(record: Record, *names: str) -> bool:
    return all(isinstance(record.get(name), list) for name in names)


_BUNDLES: tuple[tuple[Callable[[Record], bool], Callable[[Record], Iterable[Any]]], ...] = (
    (lambda r: _has_lists(r, "columns", "data"), _split_rows),
    (lambda r: _has_lists(r, "data"), lambda r: r["data"]),
    (_is_article, lambda r: _children(r, "paragraphs")),
    (lambda r: _has_lists(r, "qas"), lambda r: _children(r, "qas")),
    (lambda r: _is_table(r, Mapping), _rows_by_column),
    (lambda r: _is_table(r, list), lambda r: objects(r, "the table")),
    (_is_by_row, lambda r: ({"question_id": label, **row} for label, row in r.items())),
)


def unbundle(values: Iterable[Any]) -> Iterator[Any]:
    """Each value, or in its place the records that it holds."""
    for value in values:
        if isinstance(value, Mapping) and not isinstance(_question(value), str):
            split = next((split for matches, split in _BUNDLES if matches(value)), None)
            yield from unbundle(split(value)) if split else [value]
        else:
            yield value
