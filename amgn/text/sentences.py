"""Splitting running text into sentences, by spaCy's rules."""

import re
from functools import cache
from typing import Any

_MOST_AT_ONCE = 100_000  # spaCy holds a whole text's tokens at once.
_LONG_WORD = re.compile(r"(?<=\S{4})\S{56,}(?=\S{4})")
_LONG_RUN = re.compile(r"(?:[^\w\s]|_){6,}")


@cache
def english() -> Any:
    """spaCy's rules for English tokens and sentences."""
    import spacy

    nlp = spacy.blank("en")
    nlp.add_pipe("sentencizer")
    return nlp


def tame(text: str) -> str:
    """The same offsets, with the inside of long words and of long runs of punctuation replaced by letters.

    spaCy's tokenizer strips one mark at a time, so its time is quadratic in the length of either.
    """
    text = _LONG_WORD.sub(lambda word: "x" * len(word[0]), text)
    return _LONG_RUN.sub(lambda run: run[0][0] + "x" * (len(run[0]) - 2) + run[0][-1], text)


def wrap(text: str, width: int) -> list[str]:
    """Pieces of at most `width` characters, broken at a space where there is one."""
    return re.findall(rf"\S(?:.{{0,{width - 1}}}(?<=\S)(?=\s|$)|\S{{0,{width - 1}}})", text)


def split_sentences(text: str) -> list[str]:
    """White space becomes single spaces."""
    sentences: list[str] = []
    for whole in wrap(" ".join(text.split()), _MOST_AT_ONCE):
        # The sentencizer leaves an opening quote or bracket with the sentence before, and ends one inside
        # "Yahoo! is". So a boundary moves back to the start of its word, and never precedes lower case.
        doc = english()(tame(whole))
        starts = sorted({whole.rfind(" ", 0, sentence.start_char) + 1 for sentence in doc.sents})
        starts = [start for start in starts if not start or not whole[start].islower()]
        sentences += (whole[a:b].strip() for a, b in zip(starts, [*starts[1:], None], strict=True))
    return sentences
