"""Reading the value of a date or a number, as a tuple that sorts."""

import re

from amgn.text.mentions import MONTHS

Value = tuple[float, ...]

_SMALL_NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_SCALES = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
_NUMBER = re.compile(rf"(\d[\d,]*(?:\.\d+)?|\b(?:{'|'.join(_SMALL_NUMBERS)})\b)\s*({'|'.join(_SCALES)})?")


def date(text: str) -> Value | None:
    """The first date in `text`: the year, then the month and the day as far as they are given."""
    if not (year := re.search(r"\b\d{3,4}\b", text)):
        return None
    if not (month := re.search("|".join(MONTHS), text)):
        return (int(year[0]),)
    day = re.search(r"\b\d{1,2}\b", text)
    return int(year[0]), MONTHS.index(month[0]) + 1, *([int(day[0])] if day else [])


def number(text: str) -> Value | None:
    """The first number in `text`, without its sign, and scaled by a word such as "million" after it."""
    if not (found := _NUMBER.search(text.lower())):
        return None
    digits = found[1].replace(",", "")
    value = _SMALL_NUMBERS.index(digits) + 1 if digits in _SMALL_NUMBERS else float(digits)
    return (value * _SCALES.get(found[2], 1),)
