"""What text is indexed and searched by. Saved indexes hold these, so a change needs a new format version."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import regex
from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

from amgn.text.names import subject
from amgn.text.words import STOP_WORDS, TERM, UNSPACED, fold

# They are few, since a longer list would lose titles such as "See Yourself".
_STOPPED = TERM.findall(
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these "
    "they this to was will with"
)
ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.simple())
    .filter(Filter.remove_long(200))
    .filter(Filter.custom_stopword(list(_STOPPED)))
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
    .build()
)

_NAME_WORDS, _COMMON_NAME_WORDS = 10, 3
_ASKING = frozenset(
    {"what", "which", "who", "whom", "whose", "where", "when", "how", "why", "both", "also", "from", "s"}
    | {"do", "does", "did", "has", "have", "had", "were"}
)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_UNSPOKEN = regex.compile(r"[\p{M}\p{Cf}--\u200b]", regex.VERSION1)  # Accents, vowel signs and soft hyphens.
_UNSPACED_RUN = regex.compile(rf"[{UNSPACED}]+")
# The analyzer's stop words and the words of asking, as they are spelt when they are names: IT, WHO, Will.
_NAMES = {
    spelling for word in (*_ASKING, *_STOPPED) if len(word) > 1 for spelling in (word.upper(), word.title())
}
_NAMES -= {"The", "In", "It", "This", "An", "As", "At", "On", "Of", "And", "What", "Which"}
_NAME_BYTES = frozenset(name.encode() for name in _NAMES)
_ONLY_LETTERS = bytes(byte if bytes([byte]).isalpha() else ord(" ") for byte in range(256))
_SENTENCE_START = re.compile(r"(?:^|[.?!]\s)\W*[A-Z][a-z]+")


def _pairs(run: regex.Match[str]) -> str:
    """Nothing marks where its words end, so it is searched by each two characters."""
    return f" {' '.join(run[0][at : at + 2] for at in range(max(len(run[0]) - 1, 1)))} "


@lru_cache(maxsize=10_000)
def _plain(characters: str) -> str:
    bare = _UNSPOKEN.sub("", unicodedata.normalize("NFKD", fold(unicodedata.normalize("NFKD", characters))))
    return _UNSPACED_RUN.sub(_pairs, unicodedata.normalize("NFC", bare))


def searchable(text: str) -> str:
    """The text as the analyzer must be given it: in one case, and without marks."""
    return (text if text.isascii() else _NOT_ASCII.sub(lambda run: _plain(run[0]), text)).lower()


def terms(text: str) -> list[str]:
    """The stems of its words, each once, without those that only make it a question."""
    return list(_terms(text))


@lru_cache(maxsize=512)  # Each hop asks again for those of the question and of the paragraphs so far.
def _terms(text: str) -> tuple[str, ...]:
    words = (word for word in TERM.findall(searchable(text)) if word not in _ASKING)
    return tuple(dict.fromkeys(ANALYZER.analyze(" ".join(words))))


def small_names(text: str) -> set[str]:
    """The words that `terms` drops, where the text spells them as names."""
    words = (
        text.encode(errors="replace").translate(_ONLY_LETTERS).split()
    )  # A pattern is three times as slow.
    return {name.decode() for name in _NAME_BYTES.intersection(words)}


def asked_small_names(question: str, *, any_case: bool) -> list[str]:
    """Those that a question asks about. A capital tells only within a sentence, and among lower case."""
    if any_case:
        return sorted(small_names(f"{question.upper()} {question.title()}"))
    tells = any(word.islower() for word in question.split())
    return sorted(small_names(_SENTENCE_START.sub("", question))) if tells else []


def names(title: str) -> set[str]:
    """What running text would call it: "titan" for "Titan (moon)", and also "waco" for "Waco, Texas"."""
    whole = searchable(subject(title))
    return {" ".join(TERM.findall(name)) for name in (whole, whole.partition(", ")[0])} - {""}


def phrases(text: str) -> Iterator[tuple[str, bool]]:
    """Each run of words that could be one of `names`, and whether it starts with a capital or a digit.

    One that starts in lower case is short.
    """
    spelt = TERM.findall(text)
    words = list(map(searchable, spelt))
    for start, first in enumerate(spelt):
        capital = not first.islower()
        most = _NAME_WORDS if capital else _COMMON_NAME_WORDS
        for end in range(start + 1 + (words[start] in STOP_WORDS), min(start + most, len(words)) + 1):
            yield " ".join(words[start:end]), capital


def mentions(text: str) -> str:
    """Its words that have a capital or are numbers, but for stop words."""
    return " ".join(
        word for word in TERM.findall(text) if not word.islower() and fold(word) not in STOP_WORDS
    )
