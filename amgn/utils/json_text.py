"""JSON from users' files, within limits that keep time and memory linear."""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from amgn.errors import UserError, regular_file

MAX_NESTING = 100
MAX_NUMBER_CHARS = 100
TOO_DEEP = f"lists and objects are nested past the limit of {MAX_NESTING} levels"

_CHUNK = 1 << 17
_LONGEST_TOKEN = 12  # A cut in "-Infinity" or in a pair of \u escapes is reported this far from the end.
_VISIBLE = re.compile(r"[^ \t\r\n\ufeff]")  # Files that were joined keep their byte-order marks.
_RECORD_START = re.compile(r"[^\s,\[\]\ufeff]")


class CutOffError(UserError):
    """The text ends inside a value."""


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


class JsonStream:
    """The values of a text, with the items of a top-level array one by one. Only one is held at a time."""

    def __init__(
        self, text: TextIO, max_value_chars: int, decode: Callable[[str, int], tuple[Any, int]] = _decode
    ) -> None:
        self._text, self._max_value_chars, self._decode = text, max_value_chars, decode
        self._buffer, self._at = "", 0
        self._line, self._counted = 1, 0

    @property
    def line(self) -> int:
        """The line that has been reached."""
        self._line += self._buffer.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def with_lines(self) -> Iterator[tuple[Any, int]]:
        """Each value with its first line. Commas and the brackets of arrays only separate them."""
        while self._peek(_RECORD_START):
            line = self.line
            yield self._value(), line

    def __iter__(self) -> Iterator[Any]:
        while first := self._peek():
            if first == "[":
                yield from self._items()
            else:
                yield self._value()

    def _items(self) -> Iterator[Any]:
        self._at += 1
        if self._peek() != "]":
            yield self._value()
            while (separator := self._peek()) != "]":
                if not separator:
                    raise CutOffError("the array is not closed")
                if separator != ",":
                    raise UserError(f"not valid JSON: expected a comma before {self._excerpt(self._at)}")
                self._at += 1
                self._peek()
                yield self._value()
        self._at += 1

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > self._max_value_chars:
            raise UserError(f"one value unpacks past the limit of {self._max_value_chars:,} characters")
        # A value that is not yet whole is parsed again from its start, so the buffer grows geometrically.
        more = self._text.read(max(_CHUNK, min(3 * held, self._max_value_chars - held)))
        if more:
            self._line, self._counted = self.line, 0
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _peek(self, wanted: re.Pattern[str] = _VISIBLE) -> str:
        """Move to the next such character, and return it. It is empty at the end."""
        while not (found := wanted.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _value(self) -> Any:
        while True:
            try:
                value, self._at = self._decode(self._buffer, self._at)
                return value
            except json.JSONDecodeError as error:
                open_string = error.msg.startswith("Unterminated string")
                rest = self._buffer[error.pos : error.pos + _LONGEST_TOKEN + 1]
                fault = f"not valid JSON: {error.msg.removesuffix(' at')} at {self._excerpt(error.pos)}"
            if (open_string or len(rest) <= _LONGEST_TOKEN) and self._read_more():
                continue
            closed = len(rest) > _LONGEST_TOKEN or rest.rstrip().endswith(("}", "]"))
            raise UserError(fault) if closed and not open_string else CutOffError(fault)

    def _excerpt(self, position: int) -> str:
        return repr(self._buffer[position : position + 30])
