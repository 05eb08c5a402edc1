"""Locating a gold answer, which the data gives only as text."""

import re
from collections.abc import Iterator

from amgn.data.example import plain_spaces


def occurrences(answer: str, text: str) -> Iterator[tuple[int, int, bool, bool]]:
    """Yield (start, end, is a whole word, has the same case). White space may differ."""
    words = answer.split()
    if not words:
        return
    for match in re.finditer(r"\s*".join(map(re.escape, words)), plain_spaces(text), re.IGNORECASE):
        start, end = match.span()
        inside = text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum()
        yield start, end, not inside, match[0].split() == words
