"""Which of a question's paragraphs a piece of text names."""

from collections.abc import Iterable

from amgn.data.example import Example
from amgn.text.names import find_title, likeness
from amgn.text.words import Span

_MEANT = 0.6  # Text that is known to be a name may be a lone surname.


def paragraph_named(name: str, example: Example, among: Iterable[int]) -> int | None:
    """The first of those whose title is most like `name`, if any is close."""
    scores = {index: likeness(name, example.paragraphs[index].display_title) for index in among}
    return max((i for i in scores if scores[i] >= _MEANT), key=scores.__getitem__, default=None)


def named_pair(example: Example, pair: Iterable[int]) -> list[tuple[Span, int]]:
    """Where the question names each of two paragraphs, in its order. Empty unless it names both, apart."""
    spans = ((find_title(example.paragraphs[i].display_title, example.question), i) for i in pair)
    named = sorted((span, index) for span, index in spans if span)
    return named if len(named) == 2 and named[0][0][1] <= named[1][0][0] else []
