"""JSON from users' files, within limits that keep time and memory linear."""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from amgn.errors import CutOffError, UserError, regular_file

MAX_NESTING = 100
MAX_NUMBER_CHARS = 100
TOO_DEEP = f"lists and objects are nested past the limit of {MAX_NESTING} levels"

_CHUNK = 1 << 17
_LONGEST_TOKEN = 12  # A cut in "-Infinity" or in a pair of \u escapes is reported this far from the end.
_GAP = re.compile(r"[\s,\[\]\ufeff]*")  # Files that were joined keep their byte-order marks.


def number(text: str) -> int | float:
    """The value of a number's digits, as JSON and Python write them."""
    if len(text) > MAX_NUMBER_CHARS:
        raise UserError(f"a number is over the limit of {MAX_NUMBER_CHARS} characters")
    value = int(text) if text.lstrip("-").isdigit() else float(text)
    if math.isinf(value):
        raise UserError(f"the number {text} is over the limit of 1e308")
    return value


# Python and pandas write NaN for a missing value.
_DECODER = json.JSONDecoder(
    parse_int=number, parse_float=number, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item.values() if isinstance(item, dict) else item for item in level if _nests(item)]
        if not level:
            return
        level = [item for items in level for item in items]
    raise UserError(TOO_DEEP)


def _nests(value: Any) -> bool:
    return isinstance(value, (dict, list))


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
        check_nesting(value)
    return value, end


def loads(text: str) -> Any:
    """One JSON value. Raises a `UserError` that gives the cause, but not the file."""
    text = text.strip()
    try:
        value, end = _decode(text, 0)
    except json.JSONDecodeError as error:
        raise UserError(f"not valid JSON: {error}") from None
    if end < len(text):
        raise UserError(f"not valid JSON: more text follows the value, at character {end}")
    return value


def read_unicode(path: Path, max_bytes: int) -> str:
    """A small file in a format that is Unicode by its specification, such as JSON or TOML."""
    if regular_file(path).stat().st_size > max_bytes:
        raise UserError(f"{path} is over the limit of {max_bytes:,} bytes")
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise UserError(f"{path} is not valid Unicode text ({error}). Save it as UTF-8.") from None


def load_object(path: Path, max_bytes: int = 1_000_000) -> dict[str, Any]:
    """A file of settings, which holds one JSON object."""
    text = read_unicode(path, max_bytes)
    try:
        value = loads(text)
    except UserError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, got {value!r:.80}")
    return value


def json_values(
    text: TextIO, max_value_chars: int, decode: Callable[[str, int], tuple[Any, int]] = _decode
) -> Iterator[tuple[Any, int]]:
    """Each value of JSON Lines or of an array, with its first line. Only one is held at a time.

    The standard decoder reads each value. Commas and the array's brackets only separate them.
    """
    buffer, at, line, open_arrays, ended = "", 0, 1, 0, False
    while True:
        gap = _GAP.match(buffer, at)[0]  # type: ignore[index]
        at, line = at + len(gap), line + gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        if open_arrays > MAX_NESTING:
            raise UserError(TOO_DEEP)
        if ended and at == len(buffer):
            if open_arrays > 0:
                raise CutOffError("the array is not closed")
            return
        try:
            value, end = decode(buffer, at)
        except RecursionError:
            raise UserError(f"the record at line {line}: {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            rest = buffer[error.pos : error.pos + 30]
            in_string = error.msg.startswith("Unterminated string")
            may_go_on = in_string or len(rest) <= _LONGEST_TOKEN
            if ended or not may_go_on:
                is_cut = in_string or (may_go_on and not rest.rstrip().endswith(("}", "]")))
                cause = f"not valid JSON: {error.msg.removesuffix(' at')} at {rest!r}"
                raise (CutOffError if is_cut else UserError)(
                    f"the record at line {line} is {cause}"
                ) from None
        else:
            if ended or end < len(buffer):  # Or it may be the start of a longer number.
                yield value, line
                at, line = end, line + buffer.count("\n", at, end)
                continue
        if (held := len(buffer) - at) > max_value_chars:
            raise UserError(
                f"the record at line {line} unpacks past the limit of {max_value_chars:,} characters"
            )
        # A value that is not yet whole is read again from its start, so the buffer grows geometrically.
        more = text.read(max(_CHUNK, min(3 * held, max_value_chars - held)))
        buffer, at, ended = buffer[at:] + more, 0, not more
