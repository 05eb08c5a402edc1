"""Subjects -> questions about two of them, with balanced answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

from amgn.text.words import stems
from amgn_train.comparisons.measures import MEASURES, Measure, Reading
from amgn_train.comparisons.subjects import PERSON, Subject
from amgn_train.comparisons.vocabulary import KINDS, NEAR_SYNONYMS

# Each topic's share of the questions, while it has any left to give.
TOPICS = {"dates": 0.36, "counts": 0.14, "sizes": 0.08, "nationality": 0.14, "kind": 0.16, "shared": 0.12}

_MARGIN = 1.15  # Counts and sizes are often rounded, so closer ones are not compared.
_PLENTY = 100  # Subjects with one count or size. More do not make its questions more common.
_TRIES = 200  # Draws in a row that give nothing new, after which a form of question is spent.

Side = tuple[Subject, int]  # With the sentence that gives its fact.


class Question(NamedTuple):
    text: str
    answer: str
    sides: tuple[Side, Side]


# From random numbers and whether the answer is to be yes, or the first one named. None if the draw was unfit.
Draw = Callable[[Random, bool], Question | None]


class Form(NamedTuple):
    draw: Draw
    weight: float  # Among its topic's forms.


def _a(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiouAEIOU' and noun != 'university' else 'a'} {noun}"


def _plural(noun: str) -> str:
    if noun.endswith(("series", "species", "genus")):
        return noun.replace("genus", "genera")
    return (
        noun[:-1] + "ies" if noun.endswith(("ry", "ty", "ny")) else noun + ("es" if noun[-1] == "s" else "s")
    )


def _which(
    random: Random, said: str, right: Side, wrong: Side, first: bool, *, by_kind: bool = True
) -> Question:
    sides = (right, wrong) if first else (wrong, right)
    (a, _), (b, _) = sides
    named = by_kind and a.kind == b.kind and random.random() < 0.7
    which = "Who" if a.kind == PERSON else f"Which {a.kind}" if named else "Which"
    wordings = (
        f"{which} {said}, {a.name} or {b.name}?",
        f"{which} {said} out of {a.name} and {b.name}?",
        f"Between {a.name} and {b.name}, {which.lower()} {said}?",
    )
    return Question(random.choices(wordings, (6, 1, 2))[0], right[0].name, sides)


def _yes_or_no(wordings: Sequence[str], random: Random, yes: bool, a: Side, b: Side) -> Question:
    return Question(random.choice(wordings).format(a[0].name, b[0].name), "yes" if yes else "no", (a, b))


def _ordered(measure: Measure, found: Sequence[tuple[Subject, Reading]], random: Random) -> list[Side] | None:
    """Two subjects whose readings clearly differ, the lesser first."""
    (a, low), (b, high) = sorted(random.sample(found, 2), key=lambda item: item[1].value)
    gap = high.value[0] > low.value[0] * (1 if measure.topic == "dates" else _MARGIN)
    return [(a, low.sentence), (b, high.sentence)] if gap and low.unit == high.unit else None


def _which_is_more(
    measure: Measure, found: Sequence[tuple[Subject, Reading]], random: Random, first: bool
) -> Question | None:
    if not (sides := _ordered(measure, found, random)):
        return None
    if random.random() < 0.5:
        return _which(random, random.choice(measure.less), sides[0], sides[1], first)
    return _which(random, random.choice(measure.more), sides[1], sides[0], first)


def _is_it_more(
    measure: Measure, found: Sequence[tuple[Subject, Reading]], random: Random, yes: bool
) -> Question | None:
    if not (sides := _ordered(measure, found, random)):
        return None
    less = random.random() < 0.5
    verb, _, said = (measure.less if less else measure.more)[0].partition(" ")
    if measure.verb:
        order = "before" if less else "after"
        wording = (
            f"Did {{}} die {order} {{}}?" if verb == "died" else f"Was {{}} {measure.verb} {order} {{}}?"
        )
    else:
        wording = f"Does {{}} have {said} than {{}}?" if verb == "has" else f"Is {{}} {said} than {{}}?"
    return _yes_or_no([wording], random, yes, *(sides if less == yes else sides[::-1]))


def _same_year(verb: str, years: dict[float, list[Side]], random: Random, yes: bool) -> Question | None:
    year, other = random.choices(list(years), list(map(len, years.values())), k=2)
    if not yes and year == other:
        return None
    wording = "Did {} and {} die" if verb == "died" else f"Were {{}} and {{}} {verb}"
    sides = random.choice(years[year]), random.choice(years[year if yes else other])
    return _yes_or_no([f"{wording} in the same year?"], random, yes, *sides)


def _measure_forms(measure: Measure, subjects: Sequence[Subject]) -> Iterator[Form]:
    found = [(s, reading) for s in subjects if s.kind in measure.kinds and (reading := measure.read(s))]
    if len(found) < 2:
        return
    # People and films would otherwise leave nothing to the rest.
    weight = (len(found) if measure.topic == "dates" else min(len(found), _PLENTY)) ** 0.5
    yield Form(partial(_which_is_more, measure, found), 0.8 * weight)
    yield Form(partial(_is_it_more, measure, found), 0.12 * weight)
    if measure.verb:
        years = defaultdict(list)
        for subject, reading in found:
            years[reading.value[0]].append((subject, reading.sentence))
        yield Form(partial(_same_year, measure.verb, years), 0.08 * weight)


class _Trait:
    """Questions on one trait of subjects that could be compared, such as the nationality of bands."""

    def __init__(self, trait: str, subjects: Sequence[Subject]) -> None:
        self._trait, self.subjects = trait, [subject for subject in subjects if subject.traits[trait]]
        self._having: dict[str, list[Subject]] = defaultdict(list)
        for subject in self.subjects:
            for value in subject.traits[trait]:
                self._having[value].append(subject)

    def _pair(self, random: Random, alike: bool) -> tuple[str, Side, Side] | None:
        """A value, one subject that has it, and another that has it too or clearly lacks it.

        Values are drawn alike for both answers, so that the question's words do not give the answer away.
        """
        weights = [(len(subjects) - 1) ** 0.5 for subjects in self._having.values()]
        if not any(weights):
            return None
        value, other = random.choices(list(self._having), weights, k=2)
        a, b = random.choice(self._having[value]), random.choice(self._having[value if alike else other])
        return (value, (a, 0), (b, 0)) if alike or b.lacks(self._trait, value) else None

    def both(self, random: Random, yes: bool) -> Question | None:
        if not (pair := self._pair(random, yes)):
            return None
        value, *sides = pair
        said = value if self._trait == "nationality" else _plural(value)
        wordings = [f"Are {{}} and {{}} both {said}?", f"Are both {{}} and {{}} {said}?"]
        wordings += [f"Were {{}} and {{}} both {said}?"] * (sides[0][0].kind == PERSON)
        return _yes_or_no(wordings, random, yes, *random.sample(sides, 2))

    def same(self, random: Random, yes: bool) -> Question | None:
        if not (pair := self._pair(random, yes)):
            return None
        _, a, b = pair
        if not yes and not all(a[0].lacks(self._trait, value) for value in b[0].traits[self._trait]):
            return None
        if not yes and self._trait == "occupation" and a[0].words_in_common(b[0]):
            return None
        wordings = {
            "nationality": [
                "Are {} and {} from the same country?",
                "Do {} and {} have the same nationality?",
            ],
            "occupation": ["Do {} and {} share a profession?", "Did {} and {} have the same occupation?"],
            "kind": ["Are {} and {} the same kind of thing?"],
        }[self._trait]
        return _yes_or_no(wordings if a[0].kind == PERSON else wordings[:1], random, yes, a, b)

    def which(self, random: Random, first: bool) -> Question | None:
        if not (pair := self._pair(random, False)):
            return None
        value, right, wrong = pair
        said = value if self._trait == "nationality" else _a(value)
        return _which(random, f"is {said}", right, wrong, first, by_kind=self._trait != "kind")

    def shared(self, random: Random, _: bool) -> Question | None:
        if not (pair := self._pair(random, True)):
            return None
        value, (a, _sentence), (b, _sentence) = pair
        ours, theirs = (set(subject.traits[self._trait]) - {value} for subject in (a, b))
        if ours & theirs or any(ours & alike and theirs & alike for alike in NEAR_SYNONYMS):
            return None
        if self._trait == "occupation" and a.words_in_common(b) - stems(value):
            return None
        noun = random.choice(["profession", "occupation"]) if self._trait == "occupation" else self._trait
        wordings = [f"What {noun} do {{}} and {{}} have in common?", f"{{}} and {{}} share what {noun}?"]
        if self._trait == "kind":
            wordings = ["{} and {} are both what?", "What kind of thing are both {} and {}?"]
        return Question(random.choice(wordings).format(a.name, b.name), value, pair[1:])


def _forms(subjects: Sequence[Subject]) -> dict[str, list[Form]]:
    forms: dict[str, list[Form]] = {topic: [] for topic in TOPICS}
    for measure in MEASURES:
        forms[measure.topic] += _measure_forms(measure, subjects)
    by_kind = [[s for s in subjects if s.kind == kind] for kind in (PERSON, *KINDS)]
    traits = [(name, group) for name in ("nationality", "occupation", "genre") for group in by_kind]
    for name, group in [*traits, ("kind", subjects)]:
        trait = _Trait(name, group)
        if len(trait.subjects) < 2:
            continue
        weight = len(trait.subjects) ** 0.5
        forms["shared"].append(Form(trait.shared, weight / (3 if name == "nationality" else 1)))
        if name != "genre":  # A film may be of a genre that its paragraph does not name.
            shares = {trait.both: 0.5, trait.same: 0.3 if name == "nationality" else 0.1, trait.which: 0.3}
            topic = "nationality" if name == "nationality" else "kind"
            forms[topic] += (Form(draw, weight * share) for draw, share in shares.items())
    return forms


def generate(subjects: Sequence[Subject], random: Random) -> Iterator[tuple[str, Question]]:
    """Yield topics and questions until the subjects allow no more. No topic asks twice about one pair.

    Questions come in twos of one form: a yes and a no, or the first one named and the second.
    """
    forms, seen = _forms(subjects), set[tuple[str, ...]]()

    def fresh(topic: str, form: Form, wanted: bool) -> Question | None:
        for question in filter(None, (form.draw(random, wanted) for _ in range(_TRIES))):
            a, b = sorted(subject.name.casefold() for subject, _ in question.sides)
            if a not in b and b not in a and (topic, a, b) not in seen:
                seen.add((topic, a, b))
                return question
        return None

    while topics := [topic for topic in TOPICS if forms[topic]]:
        (topic,) = random.choices(topics, [TOPICS[topic] for topic in topics])
        (form,) = random.choices(forms[topic], [form.weight for form in forms[topic]])
        if (one := fresh(topic, form, True)) and (other := fresh(topic, form, False)):
            yield from ((topic, one), (topic, other))
        else:
            forms[topic].remove(form)
