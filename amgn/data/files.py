"""Streaming records from JSON, JSON Lines, CSV, Parquet, Arrow or the Hugging Face hub."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from amgn.data.bundles import unbundle
from amgn.data.csv_records import csv_records
from amgn.data.fields import record_id
from amgn.errors import CutOffError, UserError, regular_file
from amgn.utils.charset import encoding_of
from amgn.utils.compressed import DAMAGE, open_unpacked
from amgn.utils.json_text import json_values

T = TypeVar("T")

# What is held at once may be this large, or this many times the file. Real data packs about four to one.
MAX_UNPACKED = 100_000_000
MAX_PACKING_RATIO = 20

_HEAD = 4096  # Bytes from which the format is told.
_ROWS_AT_ONCE = 256
_UNREADABLE = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` to fetch it.",
    b"PK\x03\x04": "a compressed archive or a workbook. Unpack it, or save it as CSV.",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first.",
}
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))?:(?P<split>\w+)")


class DataSource:
    """A file, a folder or a hub data set that may be read many times. A data set is loaded only once."""

    def __init__(self, name: str | Path) -> None:
        self._name = str(name)

    def __str__(self) -> str:
        return self._name

    def __iter__(self) -> Iterator[Any]:
        path = Path(self._name)
        return file_values(path, unbundle) if path.exists() and not path.is_dir() else iter(self._data_set)

    @cached_property
    def _data_set(self) -> Iterable[Any]:
        if Path(self._name).is_dir():
            return _saved_records(Path(self._name))
        if hub := _HUB_NAME.fullmatch(self._name):
            return _hub_records(self._name, **hub.groupdict())
        raise UserError(
            f"{self}: no such file. Name a hub data set as OWNER/NAME[:CONFIG]:SPLIT, "
            "for example hotpotqa/hotpot_qa:distractor:train."
        )


def read(
    source: str | Path | DataSource,
    parse: Callable[[str, Mapping[str, Any]], T],
    *,
    limit: int | None = None,
    unique_ids: bool = True,
) -> Iterator[T]:
    """Yield `parse(id, record)` for each record of a file, or of the hub's OWNER/NAME[:CONFIG]:SPLIT."""
    seen: dict[str, int] = {}
    source = source if isinstance(source, DataSource) else DataSource(source)
    for position, record in enumerate(islice(source, limit)):
        where = f"{source}: record {position + 1}"
        if not isinstance(record, Mapping):
            raise UserError(f"{where} must be a JSON object, got {record!r:.80}")
        id = record_id(record, position)
        if seen.setdefault(id, position) != position and unique_ids:
            raise UserError(f"{where} repeats the id {id!r:.80} of record {seen[id] + 1}")
        try:
            yield parse(id, record)
        except UserError as error:
            raise UserError(f"{where} (id {id!r:.80}): {error}") from None
    if not seen:
        raise UserError(f"{source} holds no records")


def file_values(path: Path, split: Callable[[Iterator[Any]], Iterator[Any]] = iter) -> Iterator[Any]:
    """What `split` makes of a file's values or rows. The file's content tells its format, never its name."""
    room = max(MAX_UNPACKED, MAX_PACKING_RATIO * regular_file(path).stat().st_size)
    stored, count = path.open("rb"), 0
    try:
        with stored, open_unpacked(stored) as file:
            for value in split(_values(file, room)):
                yield value
                count += 1
    except (CutOffError, EOFError):
        raise UserError(
            f"{path} is cut off in record {count + 1}, as by a truncated download. Fetch it again."
        ) from None
    except UserError as error:
        raise UserError(f"{path}: {f'record {count + 1}: ' if count else ''}{error}") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid Unicode text ({error}). Save it as UTF-8.") from None
    except DAMAGE as error:
        raise UserError(f"{path} is damaged: {error}") from None


def _values(file: Any, room: int) -> Iterator[Any]:
    head = file.read(_HEAD)
    file.seek(0)
    for start, what in _UNREADABLE.items():
        if head.startswith(start):
            raise UserError(f"it is {what}")
    if head.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
        yield from _columnar_records(file, head, room)
        return
    encoding: str = json.detect_encoding(head)  # JSON is Unicode by its specification.
    is_json = head.decode(encoding, errors="ignore").lstrip()[:1] in ("[", "{", "")
    if not is_json:
        encoding = encoding_of(file.read(room)) or encoding  # All of it: an ASCII start says nothing.
        file.seek(0)
    with io.TextIOWrapper(file, encoding, newline="") as text:
        yield from (value for value, _ in json_values(text, room)) if is_json else csv_records(text, room)


def _columnar_records(file: Any, head: bytes, room: int) -> Iterator[Any]:
    import pyarrow

    kind = "Parquet" if head.startswith(_PARQUET) else "Arrow"
    if isinstance(file, io.BufferedReader):
        source = file if kind == "Parquet" else pyarrow.memory_map(str(file.name))
    else:
        source = pyarrow.BufferReader(file.read(room))
        _check_room(room + len(file.read(1)), room)
    try:
        for batch in _parquet_batches(source, room) if kind == "Parquet" else _arrow_batches(source, head):
            batch.validate(full=True)  # Arrow itself trusts a file's offsets.
            for first in range(0, len(batch), _ROWS_AT_ONCE):
                yield from batch.slice(first, _ROWS_AT_ONCE).to_pylist()
    except UserError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"it is a damaged or cut-off {kind} file: {error}") from None


def _check_room(size: int, room: int) -> None:
    if size > room:
        raise UserError(f"it unpacks past the limit of {room:,} bytes")


def _parquet_batches(source: Any, room: int) -> Iterator[Any]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(source, page_checksum_verification=True)
    for group in range(table.num_row_groups):
        _check_room(table.metadata.row_group(group).total_byte_size, room)
    return table.iter_batches(batch_size=_ROWS_AT_ONCE)


def _arrow_batches(source: Any, head: bytes) -> Iterator[Any]:
    import pyarrow

    if head.startswith(_ARROW_STREAM):
        return iter(pyarrow.ipc.open_stream(source))
    table = pyarrow.ipc.open_file(source)
    return map(table.get_batch, range(table.num_record_batches))


def _saved_records(folder: Path) -> Iterable[Any]:
    """What `datasets` wrote with `save_to_disk`."""
    if not any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        raise UserError(f"{folder} is a folder that save_to_disk did not write. Name a file in it.")
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder.resolve()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{folder} is a damaged or incomplete saved data set: {error}") from None
    if isinstance(saved, datasets.DatasetDict):
        if len(saved) != 1:
            raise UserError(
                f"{folder} holds several splits. Name one: {', '.join(str(folder / s) for s in saved)}"
            )
        (saved,) = saved.values()
    return saved.with_format(None)


def _hub_records(source: str, name: str, config: str | None, split: str) -> Iterable[Any]:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the hub data set {source}: {error}") from None
