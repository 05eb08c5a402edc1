"""What text is indexed and searched by. Saved indexes hold these, so a change needs a new format version."""

import unicodedata
from collections.abc import Iterator

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

from amgn.text.titles import subject
from amgn.text.words import STOP_WORDS, TERM, fold

# Its stop words are few, since a longer list would lose titles such as "See Yourself".
ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.simple())
    .filter(Filter.remove_long(200))
    .filter(Filter.stopword("english"))
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
    .build()
)

_NAME_WORDS, _COMMON_NAME_WORDS = 10, 3
_ASKING = frozenset(
    {"what", "which", "who", "whom", "whose", "where", "when", "how", "why", "both", "also", "from", "s"}
    | {"do", "does", "did", "has", "have", "had", "were"}
)


def searchable(text: str) -> str:
    """The text as the analyzer must be given it."""
    return unicodedata.normalize("NFC", fold(text))


def terms(text: str) -> list[str]:
    """The stems of its words, each once, without those that only make it a question."""
    words = (word for word in TERM.findall(searchable(text)) if word not in _ASKING)
    return list(dict.fromkeys(ANALYZER.analyze(" ".join(words))))


def names(title: str) -> set[str]:
    """What running text would call it: "titan" for "Titan (moon)", and also "waco" for "Waco, Texas"."""
    whole = searchable(subject(title))
    return {" ".join(TERM.findall(name)) for name in (whole, whole.partition(", ")[0])} - {""}


def phrases(text: str, *, any_case: bool = False) -> Iterator[tuple[str, bool]]:
    """Each run of words that could be one of `names`, and whether it starts with a capital or a digit.

    One that starts in lower case is short, unless the text's case is not to count.
    """
    spelt = TERM.findall(text)
    words = list(map(searchable, spelt))
    for start, first in enumerate(spelt):
        most = _COMMON_NAME_WORDS if first.islower() and not any_case else _NAME_WORDS
        for end in range(start + 1 + (words[start] in STOP_WORDS), min(start + most, len(words)) + 1):
            yield " ".join(words[start:end]), not first.islower()


def mentions(text: str) -> str:
    """Its words that have a capital or are numbers, but for stop words."""
    return " ".join(
        word for word in TERM.findall(text) if not word.islower() and fold(word) not in STOP_WORDS
    )
