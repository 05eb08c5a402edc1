"""Splitting running text into sentences, by spaCy's rules."""

import re
from functools import cache
from typing import Any

# spaCy's tokenizer is quadratic in a run of punctuation, and holds a whole text's tokens at once.
_ENDLESS_WORD = re.compile(r"\S{200}(?=\S)")
_MOST_AT_ONCE = 100_000


@cache
def _splitter() -> Any:
    import spacy

    nlp = spacy.blank("en")
    nlp.add_pipe("sentencizer")
    return nlp


def wrap(text: str, width: int) -> list[str]:
    """Pieces of at most `width` characters, broken at a space where there is one."""
    return re.findall(rf"\S(?:.{{0,{width - 1}}}(?<=\S)(?=\s|$)|\S{{0,{width - 1}}})", text)


def split_sentences(text: str) -> list[str]:
    """White space becomes single spaces, and a space is put after every 200 characters that have none."""
    spaced = _ENDLESS_WORD.sub(r"\g<0> ", " ".join(text.split()))
    sentences: list[str] = []
    for doc in map(_splitter(), wrap(spaced, _MOST_AT_ONCE)):
        # The sentencizer leaves an opening quote or bracket with the sentence before, and ends one inside
        # "Yahoo! is". So a boundary moves back to the start of its word, and never precedes lower case.
        whole = doc.text
        starts = sorted({whole.rfind(" ", 0, sentence.start_char) + 1 for sentence in doc.sents})
        starts = [start for start in starts if not start or not whole[start].islower()]
        sentences += (whole[a:b].strip() for a, b in zip(starts, [*starts[1:], None], strict=True))
    return sentences
