"""Streaming records from JSON, JSON Lines, Parquet, Arrow or the Hugging Face hub."""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import ijson

from amgn.data.records import record_id
from amgn.errors import UserError

T = TypeVar("T")

_ARROW_FILE, _ARROW_STREAM = b"ARROW1", b"\xff\xff\xff\xff"
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))?:(?P<split>\w+)")


def read(
    source: str | Path,
    parse: Callable[[str, Mapping[str, Any]], T],
    *,
    limit: int | None = None,
    unique_ids: bool = True,
) -> Iterator[T]:
    """Yield `parse(id, record)` for each record of a file, or of the hub's OWNER/NAME[:CONFIG]:SPLIT."""
    seen: dict[str, int] = {}
    for position, record in enumerate(islice(_records(str(source)), limit)):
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


def _records(source: str) -> Iterator[Any]:
    path = Path(source)
    if not path.exists():
        if hub := _HUB_NAME.fullmatch(source):
            return _hub_records(source, **hub.groupdict())
        raise UserError(
            f"{source}: no such file. Name a hub data set as OWNER/NAME[:CONFIG]:SPLIT, "
            "for example hotpotqa/hotpot_qa:distractor:train."
        )
    if path.is_dir():
        return _saved_records(path)
    if not path.is_file():
        raise UserError(f"{source} is not a regular file")
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{source} is a Git LFS pointer, not the data. Run `git lfs pull` to fetch it.")
    if head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        raise UserError(f"{source} is compressed. Unpack it first.")
    if head.startswith((_ARROW_FILE, _ARROW_STREAM)):
        return _arrow_records(path, head)
    return _parquet_records(path) if head.startswith(b"PAR1") else _json_records(path, head)


def _json_records(path: Path, head: bytes) -> Iterator[Any]:
    encoding = json.detect_encoding(head)
    text = head.decode(encoding, errors="ignore").lstrip()
    if not text and len(head) < 4096:
        return
    count = 0
    with path.open("rb") as file:
        # Only `read`: ijson would otherwise find the file's own `readinto`, which does not recode.
        stream = SimpleNamespace(read=codecs.EncodedFile(file, "utf-8", encoding).read)
        try:
            for record in ijson.items(stream, "item" if text[:1] == "[" else "", multiple_values=True):
                yield record
                count += 1
        except UnicodeError as error:
            raise UserError(f"{path} is not valid Unicode text ({error}). Save it as UTF-8.") from None
        except ijson.JSONError as error:
            detail = error.args[0]  # Bytes, when the quoted part of the file ends inside a character.
            cause = (detail.decode(errors="replace") if isinstance(detail, bytes) else detail).splitlines()[0]
            if "premature EOF" in cause or "Incomplete" in cause:
                raise UserError(
                    f"{path} is cut off in record {count + 1}, as by a truncated download. Fetch it again."
                ) from None
            raise UserError(f"{path}: record {count + 1} is not valid JSON: {cause}") from None


def _parquet_records(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256):
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is a damaged or cut-off Parquet file: {error}") from None


def _arrow_records(path: Path, head: bytes) -> Iterator[Any]:
    import pyarrow

    try:
        open_table = pyarrow.ipc.open_file if head.startswith(_ARROW_FILE) else pyarrow.ipc.open_stream
        with pyarrow.memory_map(str(path)) as file:
            for batch in open_table(file).read_all().to_batches(max_chunksize=256):
                batch.validate(full=True)  # Arrow itself trusts a file's offsets.
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is a damaged or cut-off Arrow file: {error}") from None


def _saved_records(folder: Path) -> Iterator[Any]:
    """What `datasets` wrote with `save_to_disk`."""
    if not any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        raise UserError(f"{folder} is a folder that save_to_disk did not write. Name a file in it.")
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder.resolve()))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise UserError(f"{folder} is a damaged or incomplete saved data set: {error}") from None
    if isinstance(saved, datasets.DatasetDict):
        if len(saved) != 1:
            raise UserError(
                f"{folder} holds several splits. Name one: {', '.join(str(folder / s) for s in saved)}"
            )
        (saved,) = saved.values()
    yield from saved.with_format(None)


def _hub_records(source: str, name: str, config: str | None, split: str) -> Iterator[Any]:
    import datasets

    try:
        yield from datasets.load_dataset(name, config, split=split)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the hub data set {source}: {error}") from None
