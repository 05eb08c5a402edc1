"""What a paragraph's first sentence says that its subject is."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from amgn.data.example import Paragraph
from amgn.text.names import likeness, subject
from amgn.text.words import plain_spaces, stems
from amgn_train.comparisons.vocabulary import (
    GENRES,
    KINDS,
    KINDS_WITH_NATIONALITY,
    NATIONALITIES,
    OCCUPATIONS,
)

PERSON = "person"
MAX_SENTENCE_CHARS = 1_000  # A longer one is no definition, and the patterns need not be linear below it.

_QUALIFIERS = stems("retired professional film television stage born")
_BRACKETS = re.compile(r"\([^()]*\)")
_DEFINITION = re.compile(
    r"(?P<name>.{1,120}?) (?P<verb>is|was|are|were) "
    r"(?:an?|(?=the \w+ (?:studio )?album)the) (?P<rest>.*)"
)
# Where the noun phrase after "is a" ends.
_END = re.compile(
    r" (?:of|in|on|at|by|for|from|with|to|as|about|near|between|that|which|who|whose|where"
    r"|and (?:is|was|has|the|one)|based|best|most|known|located|situated|headquartered|formed|founded"
    r"|established|written|directed|produced|starring|featuring|released|published|developed|created|set"
    r"|made|built|owned|serving|consisting)\b"
    r"|[;:]|\.(?: |$)"
)
_NO_SUBJECT = re.compile(r"^Lists? of|^,|\(disambiguation\)| (?:and|or|&) |[()?]")
_IMAGINED = re.compile(r"\b(?:fictional|character|upcoming|proposed|planned|unreleased|cancell?ed)\b")
# These are not nationalities.
_IDIOM = re.compile(
    r"\w+(?: rules)? football\b|(?:African|Native|Latin|South|North|West) (?!Korean)\w+|\w+ language"
)


def without_brackets(text: str) -> str:
    """With single spaces, and no asides in up to two levels of brackets."""
    return " ".join(_BRACKETS.sub(" ", _BRACKETS.sub(" ", text)).split()).replace(" ,", ",")


def _pattern(words: Iterable[str]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


_NATIONALITY = re.compile(
    rf"(?:(?:\d{{4}}|former|retired) )?({_pattern(NATIONALITIES)}) (?!and |or |born |[A-Z])"
)
_OCCUPATION = re.compile(rf"(?:^|[ -])({_pattern(OCCUPATIONS)})(?=$|,| and |-(?:{_pattern(OCCUPATIONS)}))")
_KIND = re.compile(rf"(?:^| )({_pattern(KINDS)}),?$")
# "An art director" and "a ghost town" are not what a question about directors or towns means.
_ANOTHER_SENSE = re.compile(
    r"(?:art|music|musical|managing|executive|creative|athletic|casting|artistic) director"
    r"|(?:ghost|company) town|(?:amusement|theme|water|business|baseball|car) park"
    r"|soap opera|extended play|comic book|(?:band|duo|trio|quartet) of"
)


@dataclass(frozen=True)
class Subject:
    paragraph: Paragraph
    name: str
    kind: str  # PERSON, or one of KINDS.
    description: str  # Such as "1969 American drama film".
    sentences: tuple[str, ...]  # The paragraph's, with plain spaces.

    @cached_property
    def text(self) -> str:
        return " ".join(self.sentences)

    @cached_property
    def traits(self) -> dict[str, tuple[str, ...]]:
        """Its "nationality", "occupation", "kind" and "genre", as far as its first sentence gives them."""
        description = self.description
        named = _NATIONALITY.match(description) if not _IDIOM.search(description) else None
        alone = named and sum(name in description for name in NATIONALITIES) == 1
        return {
            "nationality": (named[1],) if named and alone and self.kind in KINDS_WITH_NATIONALITY else (),
            "occupation": _occupations(description) if self.kind == PERSON else (),
            "kind": () if self.kind == PERSON else (self.kind,),
            "genre": tuple(
                g for g in GENRES.get(self.kind, ()) if re.search(rf"\b{g}\b", description.lower())
            ),
        }

    def words_in_common(self, other: "Subject") -> set[str]:
        """The stems that both descriptions have in lower case. Among them may be an unknown occupation."""
        ours, theirs = (stems(" ".join(re.findall(r"\b[a-z]+", s.description))) for s in (self, other))
        return ours & theirs - _QUALIFIERS

    def lacks(self, trait: str, value: str) -> bool:
        """Whether it has other values of the trait, and nothing in its paragraph hints at this one."""
        hints = {"nationality": NATIONALITIES, "occupation": OCCUPATIONS, "kind": KINDS}[trait][value]
        flags = re.NOFLAG if trait == "nationality" else re.IGNORECASE
        hinted = re.search(rf"\b(?:{'|'.join(map(re.escape, hints))})", self.text, flags)
        return bool(self.traits[trait]) and value not in self.text and not hinted


def _occupations(description: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_OCCUPATION.findall(description)))


def read_subject(paragraph: Paragraph) -> Subject | None:
    """The subject, if the paragraph opens with "TITLE is a ..." and names a known kind or occupation."""
    name = plain_spaces(subject(paragraph.display_title))
    sentences = tuple(plain_spaces(sentence).strip() for sentence in paragraph.sentences)
    if not name or _NO_SUBJECT.search(name) or max(map(len, sentences), default=0) > MAX_SENTENCE_CHARS:
        return None
    opening = _DEFINITION.match(without_brackets(sentences[0])) if sentences else None
    if not opening or likeness(opening["name"], name) < 0.6 or _IMAGINED.search(opening["rest"]):
        return None
    if name.partition(", ")[0].split()[-1].casefold() not in opening["name"].casefold():
        return None  # The paragraph "Muse discography" opens with "Muse is a band".
    description = _END.split(opening["rest"], maxsplit=1)[0].rstrip(", ")
    if _ANOTHER_SENSE.search(opening["rest"], endpos=len(description) + len(" of")):
        return None
    if thing := _KIND.search(description):
        return Subject(paragraph, name, thing[1], description, sentences)
    if (
        _occupations(description)
        and opening["verb"] in ("is", "was")
        and re.search(r"\(.*\d{4}", sentences[0])
    ):
        return Subject(paragraph, name, PERSON, description, sentences)
    return None
