"""Locating a gold answer, which the data gives only as text."""

import re
from collections.abc import Iterator, Sequence

from amgn.data.example import Labels, plain_spaces
from amgn.data.features import ANSWER_TYPES, NO_SPAN
from amgn.data.window import Window


def occurrences(answer: str, text: str) -> Iterator[tuple[int, int, bool, bool]]:
    """Yield (start, end, is a whole word, has the same case). White space may differ."""
    words = answer.split()
    if not words:
        return
    for match in re.finditer(r"\s*".join(map(re.escape, words)), plain_spaces(text), re.IGNORECASE):
        start, end = match.span()
        inside = text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum()
        yield start, end, not inside, match[0].split() == words


def locate_answer(labels: Labels, gold: Sequence[Window]) -> list[int]:
    """Its type, first and last token. Only `gold` is searched: a match in a distractor is a coincidence."""
    if (word := labels.answer.strip().lower()) in ANSWER_TYPES[1:]:
        return [ANSWER_TYPES.index(word), NO_SPAN, NO_SPAN]
    candidates = []
    for window in gold:
        supporting = [span for s, span in window.sentences.items() if window.cite(s) in labels.facts]
        for answer in (labels.answer, *labels.aliases):
            for start, end, whole, same_case in occurrences(answer, window.text):
                if tokens := window.tokens(start, end):
                    supported = any(a < end and start < b for a, b in supporting)
                    merit = whole, answer == labels.answer, supported, same_case
                    candidates.append((merit, [0, tokens[0], tokens[-1]]))
    return max(candidates, key=lambda c: c[0])[1] if candidates else [0, NO_SPAN, NO_SPAN]
