"""Words: where they end, and which of them carry a text's meaning."""

import re
from collections.abc import Iterable, Mapping
from importlib.resources import files

import regex

Span = tuple[int, int]  # A half-open range of characters.

# The English list of spaCy 3.8 (MIT licence). Saved models have learnt on exactly these.
STOP_WORDS = frozenset(files(__package__).joinpath("stop_words.txt").read_text("utf-8").split())
# What names, titles and lexical features are compared by. Saved models have learnt on exactly these.
TERM = re.compile(r"\w+")
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[[\w\xad]--[{UNSPACED}]]++"
# A word as a reader sees it. "3.5", "5:30" and "O'Brien" are one word each, and "Rome's" and
# "Rome-based" two. In a script that has no spaces, any character may end a word.
WORD = regex.compile(
    rf"{_LETTERS}(?:(?:(?<=\d)[.,:](?=\d)|['\u2019](?![sS]\b)){_LETTERS})*+|\w\p{{M}}*", regex.VERSION1
)
# Addresses and UUIDs, whose punctuation does not end them.
_UNBROKEN = regex.compile(
    r"\b(?:[a-z]{2,9}://|www\.)[^\s\"'<>()\[\]]*[\w/]|[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)++"
    r"|\b[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b",
    regex.IGNORECASE,
)
QUESTION_WORD = "(?:wh(?:at|ich|o|om|ose|ere|en|y)|how)"
_STEM = 5
_FAR = 2**32


def whole_words(text: str, start: int, end: int) -> tuple[int, int]:
    """The span of characters, widened until it neither starts nor ends inside a word or an address."""
    around = text.rfind(" ", 0, start) + 1, text.find(" ", end) % (len(text) + 1)
    for word in (word for pattern in (WORD, _UNBROKEN) for word in pattern.finditer(text, *around)):
        if word.start() < end and start < word.end():
            start, end = min(start, word.start()), max(end, word.end())
    return start, end


def number_words(texts: Mapping[int, str], tokens: Iterable[tuple[int, int, int]]) -> list[int]:
    """Number tokens by the spaces before them, so that the difference of two measures a span in words.

    Args:
        texts: Each paragraph's text, by its index.
        tokens: Each token's paragraph, and its first and past-the-last character there.

    Returns:
        A number for each token, or -1 for one with no characters. The numbers leap between paragraphs and
        over text that was cut, so that no span crosses either.
    """
    numbers, number, home, reached = [], 0, None, 0
    for paragraph, start, end in tokens:
        if end <= start:
            numbers.append(-1)
            continue
        if paragraph != home:
            number += _FAR
        elif start > reached:
            number += 1 if is_blank(texts[paragraph][reached:start]) else _FAR
        numbers.append(number)
        home, reached = paragraph, end
    return numbers


def fold(text: str) -> str:
    """The same however the text is capitalised. `casefold` alone tells a dotless i from its capital."""
    return text.upper().casefold()


def stems(text: str) -> set[str]:
    """The rough stems of the words that are not stop words."""
    return {
        w.removesuffix("s")[:_STEM] if w.isalpha() else w for w in set(WORD.findall(fold(text))) - STOP_WORDS
    }


_WHITESPACE = re.compile(r"[^\S ]")
_VISIBLE = re.compile(r"[^\s\x00-\x1f\xad\u200b-\u200f\u2060\ufeff]")


def plain_spaces(text: str) -> str:
    """The same offsets, with all white space plain: no-break spaces give HotpotQA's distractors away."""
    return _WHITESPACE.sub(" ", text)


def is_blank(text: str) -> bool:
    return _VISIBLE.search(text) is None


def squeezed(text: str) -> str:
    """In lower case, and without white space."""
    return "".join(text.lower().split())
