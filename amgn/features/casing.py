"""Spelling a question as its paragraphs do, so that the case it was typed in cannot change its answer."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace

import regex

from amgn.config import Rules
from amgn.data.example import Example
from amgn.text.mentions import MONTHS
from amgn.text.words import STOP_WORDS, WORD, fold

_OPENING = regex.compile(r"(?:^\W*|(?<=\p{Ll}{3}|\d)[.?!]\s+)\K\w")
_CAPITALISED = {fold(word): word for word in ("I", *MONTHS) if word not in ("May", "March")}

# A word between its neighbours, all folded. "" is the edge of the text, and None is any word.
Context = tuple[str | None, str, str | None]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", fold(text))


def _in_context(text: str) -> Iterator[tuple[str, str, str]]:
    words = ["", *text.split(), ""]
    return zip(words, words[1:], words[2:], strict=False)


def _spellings(example: Example, wanted: Set[str]) -> dict[Context, Counter[str]]:
    """How often the paragraphs spell each wanted word each way, in each context."""
    spellings: dict[Context, Counter[str]] = defaultdict(Counter)
    for paragraph in example.paragraphs:
        for line, text in enumerate((paragraph.display_title, *paragraph.sentences)):
            spelt = WORD.findall(text)
            for (before, word, after), spelling in zip(
                _in_context(_folded(" ".join(spelt))), spelt, strict=True
            ):
                # "The" has a capital at the start of any sentence, which tells nothing.
                if word in wanted and (before or not line or word not in STOP_WORDS):
                    for context in (
                        (before, word, after),
                        (before, word, None),
                        (None, word, after),
                        (None, word, None),
                    ):
                        spellings[context][spelling] += 1
    return spellings


def _spell(before: str, word: str, after: str, spellings: dict[Context, Counter[str]]) -> str:
    """By the longest context that the paragraphs have. A stop word needs the company of one that is not."""
    pairs: list[Context] = [(before, word, None), (None, word, after)]
    levels: list[list[Context]] = [
        [(before, word, after)] if before and after else [],
        [pair for pair in pairs if "" not in pair and not STOP_WORDS.issuperset(filter(None, pair))],
        [] if word in STOP_WORDS else [(None, word, None)],
    ]
    for contexts in levels:
        if votes := sum((spellings[context] for context in contexts), Counter[str]()):
            return max(votes, key=lambda spelling: (votes[spelling], spelling))
    return _CAPITALISED.get(word, word)


def recase(example: Example) -> Example:
    """The example, with each word of its question spelt as the paragraphs spell it beside the same words.

    Other words are in lower case, but for a sentence's first. The result depends on no case in the question.
    """
    question = _folded(example.question)
    asked = WORD.findall(question)
    spellings = _spellings(example, set(asked))
    chosen = (_spell(*context, spellings) for context in _in_context(" ".join(asked)))
    question = WORD.sub(lambda _: next(chosen), question)
    return replace(example, question=_OPENING.sub(lambda letter: letter[0].upper(), question))


def respelt(example: Example, rules: Rules) -> Example:
    """The example as a model with these rules reads it."""
    return recase(example) if rules.recase else example
