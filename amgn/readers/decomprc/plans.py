"""A comparison's operation and its two sub-questions, chosen by rule from its words."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from amgn.readers.decomprc.pointers import as_question

Operation = Literal[
    "which is greater",
    "which is smaller",
    "is greater",
    "is smaller",
    "which is true",
    "and",
    "or",
    "is equal",
    "is not equal",
    "intersection",
]
LOGICAL = ("which is true", "and", "or")

_EARLIER = "old(?:er|est)|earli(?:er|est)|first|before"
_LATER = "young(?:er|est)|lat(?:er|est)|last|new(?:er|est)|recent(?:ly)?|after|second"
_GREATER = "more|most|(?:larg|bigg|tall|high|long|great|deep|wid)(?:er|est)"
_SMALLER = "less|least|(?:few|small|short|low)(?:er|est)"
_EVENTS = "born|founded|formed|released|established|created|opened|built|published|started|made|written"
_SHARED = r"both|either|in common|common|mutual|shared"
_MEASURES = {"larg": "large", "bigg": "big", "wid": "wide", "small": "large", "short": "long", "low": "high"}


class Plan(NamedTuple):
    operation: Operation
    entities: tuple[str, str]
    questions: tuple[str, str]
    dated: bool = False  # Whether the answers are dates.


def _find(words: str, text: str) -> re.Match[str] | None:
    return re.search(rf"\b(?:{words})\b", text, re.IGNORECASE)


def is_polar(question: str) -> bool:
    """Whether it reads as a yes/no question."""
    opens = re.match(r"\W*(?:is|are|was|were|do|does|did|has|have|can)\b", question, re.IGNORECASE)
    return bool(opens) or not _find("what|which|who|where|when|how|name", question)


def plan(question: str, pointers: Sequence[int]) -> Plan:
    """`pointers` are the characters at which the two entities start and end."""
    a, b, c, d = pointers
    before, between, after = question[:a], question[b:c], question[d:]
    entities, rest = (question[a:b], question[c:d]), f"{before} {between} {after}"
    shared = _find(f"{_SHARED}|share|same", rest)
    picks = _find("who|which (?:one|is|was|has|had|of)", rest) and not shared
    choice = bool(picks or (_find("or", between) and not _find("either", rest)))
    polar = is_polar(f"{before} it {after}")

    def asking(operation: Operation, opening: str, ending: str, dated: bool = False) -> Plan:
        first, second = (as_question(opening, entity, ending) for entity in entities)
        return Plan(operation, entities, (first, second), dated)

    def ordering(greater: object) -> Operation:
        if choice:
            return "which is greater" if greater else "which is smaller"
        return "is greater" if greater else "is smaller"

    event = found[0] if (found := _find(_EVENTS, rest)) else "born" if _find("who", rest) else "created"
    when = ("When did", "die") if _find("died?", rest) else ("When was", event)
    if choice or (polar and _find("than|before|after", between)):
        if _find(f"{_EARLIER}|{_LATER}", rest):
            return asking(ordering(_find(_LATER, rest)), *when, dated=True)
        if size := _find(f"{_GREATER}|{_SMALLER}", rest):
            operation = ordering(_find(_GREATER, size[0]))
            if _find("more|most|less|least|fewer|fewest", size[0]):
                things = re.split(r"[,:?]|\s{2}|\b(?:than|or)\b", rest[size.end() :])[0]
                return asking(operation, f"How many {things} does", "have")
            stem = re.sub("(?:er|est)$", "", size[0].lower())
            return asking(operation, f"How {_MEASURES.get(stem, stem)} is", "")
    if polar and (same := _find(r"(same|different) ((?:(?!as\b)\w+ ?){1,3})", rest)):
        operation = "is equal" if same[1].lower() == "same" else "is not equal"
        if _find("years?", same[2]):
            return asking(operation, *when, dated=True)
        return asking(operation, f"What is the {same[2]} of", "")

    if not choice and re.fullmatch(r"what do(?:es)?(?: both)?\s*", before, re.IGNORECASE) and shared:
        return asking("intersection", "What is", "")

    operation = "which is true" if choice else "intersection"
    if polar and not choice:
        operation = "or" if _find("either", rest) else "and"
    alone = (re.sub(rf"\b(?:{_SHARED})\b", "", part, flags=re.IGNORECASE) for part in (before, after))
    return asking(operation, next(alone), next(alone))
