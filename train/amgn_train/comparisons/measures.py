"""The dates, counts and sizes that a paragraph gives of its subject, and how a question asks for each."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from amgn.text.mentions import MONTHS
from amgn.text.quantities import Value, date, number
from amgn_train.comparisons.subjects import PERSON, Subject, without_brackets
from amgn_train.comparisons.vocabulary import OCCUPATIONS

_MONTH = f"(?:{'|'.join(MONTHS)})"
_DATE = rf"(?:(?:\d\d? )?{_MONTH}(?: \d\d?)?,? )?\b(?:1\d{{3}}|20\d\d)\b(?![-\u2013/]\d\d?\b)"
_NO_RANGE = r"(?<![\d,.\u2013-])(?<!\d to )(?<!\d and )(?<!\d or )"
_NUMBER = _NO_RANGE + r"\b(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?: million)?"
_COUNT = rf"(?:{_NUMBER}|(?<![\w-])(?:one|two|three|four|five|six|seven|eight|nine|ten))"
_LIFE = re.compile(rf"\([^()]*?(?P<born>{_DATE})(?:[^\d()]*?[\u2013\u2014-][^\d()]*?(?P<died>{_DATE}))?")
_UNSURE = re.compile(
    r"\b(?:c|ca|fl|d|r)\.|\b(?:circa|or|BCE?|died|baptized|baptised|before|after|reigned)\b|\?"
)
_BAND_SIZES = {"duo": 2, "trio": 3, "quartet": 4, "quintet": 5}
_LINE_UP = re.compile(r"\b(?:(?:consist(?:s|ed|ing)|composed|comprised) of|comprises) (.+?) ?\.$")
_MEMBER = re.compile(r"(?:[a-z/-]+ ){0,3}[A-Z][\w'.-]*(?: \"?[A-Z][\w'-]*\"?){1,2}(?: on [a-z/ ]+)?")
_OCCUPATION = re.compile(rf"\b(?:{'|'.join(OCCUPATIONS)})\b")
_UNITS = {
    "height": {"m": "m|metres?|meters?", "ft": "ft|feet|foot"},
    "length": {"km": "km|kilometres?|kilometers?", "mi": "mi|miles?"},
    "area": {
        "km2": "km2|km\u00b2|square kilomet(?:re|er)s",
        "sq mi": "sq mi|square miles",
        "acres": "acres?",
        "ha": "ha|hectares?",
    },
}


class Reading(NamedTuple):
    value: Value
    sentence: int
    unit: str = ""  # Only readings in one unit are compared.


def _about_it(subject: Subject) -> Iterator[tuple[int, str]]:
    """The first sentence, and those others that start with the subject, perhaps after a phrase."""
    names = rf"It|Its|The {subject.kind}|The (?:group|population)|(?:The )?{re.escape(subject.name)}"
    lead = r"(?:(?:At|With|Standing|Rising|Covering|As of)\b.{1,60}?, )?"
    pattern = re.compile(
        rf"{lead}(?:{names}|There (?:are|is))\b(?!'s)|(?:Formed|Founded|Established|Released) ", re.I
    )
    for index, sentence in enumerate(subject.sentences):
        if not index or pattern.match(sentence):
            yield index, without_brackets(sentence)


def _life(end: str, subject: Subject) -> Reading | None:
    opening = re.split(r" (?:is|was) an? ", subject.sentences[0], maxsplit=1)[0]
    found = _LIFE.search(opening)
    if not found or _UNSURE.search(opening) or not (found["died"] or "born" in found[0]):
        return None
    value = date(found[end] or "")
    return Reading(value, 0) if value else None


def _year_of_work(subject: Subject) -> Reading | None:
    """From "a 1969 film", unless the paragraph dates a release to another year."""
    year = re.match(r"(1\d{3}|20\d\d) ", subject.description)
    others = re.findall(r"(?:released|published|premiered)\D{0,40}(?:\d\d?\D{1,12})?(\d{4})", subject.text)
    return Reading((int(year[1]),), 0) if year and set(others) <= {year[1]} else None


def _event(verbs: str, subject: Subject) -> Reading | None:
    """From "It was founded in Leeds in 1890", if that is the only such date."""
    dated = rf"(?:{verbs})(?: (?:in|by|at|as|through) (?:(?! and | wh)[^\d;]){{1,60}}?)? (?:in|on) ({_DATE})"
    if len(re.findall(rf"(?:{verbs})\b", subject.text, re.IGNORECASE)) != 1:
        return None
    place = r"(?: (?:from|in|based in|by)(?: the)?(?: [A-Z][\w.'-]*,?)+)*"
    for index, sentence in _about_it(subject):
        before = r"(?:(?:It|The \w+|" + re.escape(subject.name) + r") (?:was |were )?)?(?:first )?"
        opening = rf".*?{re.escape(subject.description)}{place},? (?:(?:that|which) (?:was )?)?(?:first )?"
        found = re.match(rf"{before if index else opening}(?i:{dated})", sentence)
        if found and (value := date(found[1])):
            return Reading(value, index)
    return None


def _only(
    pattern: str, subject: Subject, *, cue: str = "", unless: str = r"\Z."
) -> tuple[re.Match[str], int] | None:
    """The paragraph's one match, if its sentence is about the subject, with `cue` and not `unless`."""
    if len(re.findall(pattern, without_brackets(subject.text))) != 1:
        return None
    for index, sentence in _about_it(subject):
        if (
            (found := re.search(pattern, sentence))
            and re.search(cue, sentence)
            and not re.search(unless, sentence)
        ):
            return found, index
    return None


def _count(pattern: str, unless: str, subject: Subject) -> Reading | None:
    found = _only(pattern.replace("#", f"({_COUNT})"), subject, unless=unless)
    value = found and number(found[0][1])
    return Reading(value, found[1]) if found and value else None


def _size(dimension: str, cue: str, unless: str, subject: Subject) -> Reading | None:
    units = _UNITS[dimension]
    found = _only(rf"({_NUMBER})[ -]({'|'.join(units.values())})\b", subject, cue=cue, unless=unless)
    if not found or not (value := number(found[0][1])):
        return None
    return Reading(value, found[1], next(u for u, spelt in units.items() if re.fullmatch(spelt, found[0][2])))


def _members(subject: Subject) -> Reading | None:
    """From "a trio", "a five-piece band", or a sentence that ends with a list of the members."""
    pieces = re.search(rf"({_COUNT})[- ](?:piece|member)\b", subject.description)
    value = (
        number(pieces[1]) if pieces else (_BAND_SIZES[subject.kind],) if subject.kind in _BAND_SIZES else None
    )
    if value:
        return Reading(value, 0)
    for index, sentence in _about_it(subject):
        if (found := _LINE_UP.search(sentence)) and not re.search(r"original|former|initial", sentence):
            # The comma in "Ann Lee, guitar" or "Ann Lee, Jr." fails the check below.
            listed = re.split(r",? and (?=(?:[a-z/]+ )*[A-Z])|, ", found[1])
            return (
                Reading((len(listed),), index) if listed[1:] and all(map(_MEMBER.fullmatch, listed)) else None
            )
    return None


def _professions(subject: Subject) -> Reading | None:
    """The length of a list that has only known occupations, if the paragraph names no other."""
    listed = re.split(r",? and |, ", subject.description)
    named = set(_OCCUPATION.findall(subject.text))
    whole = f"{subject.description}." in subject.sentences[0] and not re.search(r"\balso\b", subject.text)
    if whole and len(listed) == len(named) == len(subject.traits["occupation"]):
        return Reading((len(listed),), 0)
    return None


class Measure(NamedTuple):
    topic: str
    kinds: tuple[str, ...]  # Those that are compared with each other.
    read: Callable[[Subject], Reading | None]
    # What is said of the lesser one, and of the greater. A yes-or-no question is made from the first of each.
    less: tuple[str, ...]
    more: tuple[str, ...]
    verb: str = ""  # Of a date: "born", in "Was A born before B?".


def _dated(
    verb: str, kinds: str, read: Callable[[Subject], Reading | None], *, ages: bool = False
) -> Measure:
    said = verb if verb == "died" else f"was {verb}"
    less: tuple[str, ...] = f"{said} first", f"{said} earlier"
    more: tuple[str, ...] = f"{said} later", f"{said} more recently"
    if ages:
        less, more = (*less, "is older"), (*more, "is younger" if kinds == PERSON else "is newer")
    return Measure("dates", tuple(kinds.split(", ")), read, less, more, verb)


def _counted(things: str, kinds: str, read: Callable[[Subject], Reading | None]) -> Measure:
    more = f"has more {things}", f"has the greater number of {things}"
    return Measure("counts", tuple(kinds.split(", ")), read, (f"has fewer {things}",), more)


def _sized(less: str, more: str, kinds: str, read: Callable[[Subject], Reading | None]) -> Measure:
    return Measure("sizes", tuple(kinds.split(", ")), read, (f"is {less}",), (f"is {more}",))


_FOUNDED = partial(_event, "founded|established")
_HEIGHT = partial(_size, "height", r"\b(?:tall|high|height)\b", r"\bthan\b|summit|\bsea\b|elevation|altitude")
_ELEVATION = partial(
    _size, "height", r"\b(?:high|height|elevation|sea level)\b", r"prominence|\b(?:than|after)\b"
)
_AREA = partial(
    _size, "area", r"\barea\b|\bcover|\ban? [\d,.]+[ -]|encompass", r"basin|catchment|drain|of which"
)
_ELSEWHERE = r"\b(?:north|south|east|west)\w* of|\bfrom\b|\baway\b|\bwide\b|\bwithin\b"
_TOWERS = "skyscraper, building, tower, hotel"

MEASURES = (
    _dated("born", PERSON, partial(_life, "born"), ages=True),
    _dated("died", PERSON, partial(_life, "died")),
    _dated("released", "film, documentary", _year_of_work, ages=True),
    _dated("released", "video game", _year_of_work),
    _dated("released", "album", partial(_event, "released")),
    _dated("published", "novel, book", _year_of_work),
    _dated("formed", "band, duo, trio", partial(_event, "formed|founded"), ages=True),
    _dated("founded", "university, college, school", _FOUNDED, ages=True),
    _dated("founded", "magazine, newspaper, journal", _FOUNDED, ages=True),
    _dated("founded", "company, airline, record label, restaurant chain", _FOUNDED, ages=True),
    _counted(
        "species",
        "genus",
        partial(
            _count,
            r"#(?: (?:accepted|known|recogni[sz]ed|extant))? species",
            r"\bfamily (?:of|with)|cultivat|\bonly\b",
        ),
    ),
    _counted("members", "band, duo, trio, quartet", _members),
    _counted(
        "floors",
        _TOWERS,
        partial(
            _count,
            r"\b(?:has|with|stands|is|an?|and) (?:[a-z]+ )?#[- ](?:stor(?:e?y|ies|eys)|floors?)\b",
            r"garage|podium|\btwo\b",
        ),
    ),
    _counted("acts", "opera", partial(_count, r"\bin # acts?\b", r"originally")),
    _counted(
        "inhabitants",
        "city, town, village",
        partial(
            _count, r"population (?:of|was|is) #(?![\d,.]*%)", r"(?i)metro|urban|\barea\b|municipality|parish"
        ),
    ),
    _counted(
        "students",
        "university, college, school",
        partial(_count, r"# students", r"graduate|international|campuses|students in [A-Z]"),
    ),
    _counted("professions", PERSON, _professions),
    _sized("shorter", "taller", _TOWERS, _HEIGHT),
    _sized("lower", "higher", "mountain, peak", _ELEVATION),
    _sized("shorter", "longer", "river, canal", partial(_size, "length", r"\blong\b|length", _ELSEWHERE)),
    _sized("shorter", "longer", "highway, road", partial(_size, "length", r"\blong\b|length", _ELSEWHERE)),
    _sized("smaller", "larger", "park", _AREA),
    _sized("smaller", "larger", "lake, reservoir", _AREA),
    _sized("smaller", "larger", "island", _AREA),
)
