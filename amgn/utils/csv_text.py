"""CSV from users' files, as spreadsheets and pandas write it."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from amgn.errors import CutOffError, UserError

DELIMITERS = ",;\t|"
_NO_LIMIT = 2**31 - 1


def csv_rows(
    lines: Iterable[str], delimiter: str, max_row_chars: int = _NO_LIMIT, *, strict: bool = False
) -> Iterator[tuple[list[str], int]]:
    """Each row's cells, and its first line. If `strict`, nothing but a delimiter may follow a quotation."""
    line, room = 1, max_row_chars

    def counted() -> Iterator[str]:
        nonlocal room
        for text in lines:
            if (room := room - len(text)) < 0:
                raise UserError(f"one row unpacks past the limit of {max_row_chars:,} characters")
            yield text
        if room < max_row_chars:
            raise CutOffError(f"a quotation mark in the row at line {line} is never closed")

    reader = csv.reader(counted(), delimiter=delimiter, skipinitialspace=True, strict=strict)
    while True:
        limit = csv.field_size_limit(_NO_LIMIT)  # It is the whole process's, so it is put back.
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise UserError(f"line {line} is not valid CSV: {error}") from None
        finally:
            csv.field_size_limit(limit)
        if row is None:
            return
        yield row, line
        line, room = reader.line_num + 1, max_row_chars


def split_line(line: str, delimiter: str) -> list[str]:
    """One line's cells. It has none if it ends within a quotation."""
    try:
        return next(csv_rows([line], delimiter))[0]
    except CutOffError:
        return []


def layout(lines: Sequence[str], delimiters: str = DELIMITERS) -> tuple[str, int]:
    """The delimiter that splits most of these lines alike, and into how many cells."""
    widths = Counter((d, len(split_line(line, d))) for d in delimiters for line in lines)
    return max(
        (found for found in widths if found[1] > 1), key=widths.__getitem__, default=(delimiters[0], 1)
    )
