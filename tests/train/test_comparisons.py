"""`amgn generate`: what it reads of a paragraph, and whether its labels are true."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from amgn.cli import app
from amgn.data.example import Paragraph
from amgn.data.files import read
from amgn.data.records import parse_labelled
from amgn.errors import UserError
from amgn_train.comparisons.command import generate_file
from amgn_train.comparisons.measures import MEASURES
from amgn_train.comparisons.questions import TOPICS
from amgn_train.comparisons.subjects import read_subject
from tests import samples

COUNTRIES, JOBS = ("French", "Danish", "Italian"), ("poet", "boxer", "painter", "singer")


def _world():
    """Each made-up subject's sentences, and the truth that they state."""
    for n, letter in enumerate("abcdefghijkl"):
        country, job, year = COUNTRIES[n % 3], JOBS[n % 4], 1900 + 7 * (n // 2)
        name = f"Ann O{letter}ley"
        yield name, [f"{name} (born 3 May {year}) is a {country} {job}."], (year, {country, job})
        name = f"Tower Q{letter}x"
        text = [f"{name} is a skyscraper in Oslo.", " Oslo has trams.", f" It is {50 + 30 * n} m tall."]
        yield name, text, (50 + 30 * n, {"skyscraper"})
        name = f"Z{letter}thus"
        yield name, [f"{name} is a genus of about {11 + 9 * n} species."], (11 + 9 * n, {"genus"})


TRUTH = {name: truth for name, _, truth in _world()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("world") / "world.json"
    path.write_text(json.dumps([{"question": "Why?", "context": [row[:2] for row in _world()]}]))
    return str(path)


def _right_answers(question):
    a, b = sorted((name for name in TRUTH if name in question), key=question.index)
    (first, ours), (second, theirs) = TRUTH[a], TRUTH[b]
    named = {t for t in ours | theirs if t in question.replace("genera", "genus")}
    less = re.search(r"first|earlier|older|before|fewer|shorter", question)
    if less or re.search(r"later|recently|younger|after|more|greater|taller", question):
        assert first != second
        holds = (first < second) == bool(less)
    elif "same year" in question:
        holds = first == second
    elif re.search(r"country|nationality|profession|occupation|kind of thing|both what", question):
        shared = ours & theirs
        shared = (
            shared & set(COUNTRIES) if re.search("country|nationality", question) else shared - set(COUNTRIES)
        )
        if re.search(r"[Ww]hat", question):
            return shared
        holds = bool(shared)
    elif "both" in question:
        holds = named <= ours & theirs
    else:
        assert (named <= ours) != (named <= theirs)
        holds = named <= ours
    if re.match(r"Wh|Between", question):
        return {a if holds else b}
    return {"yes" if holds else "no"}


@settings(max_examples=4, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32))
def test_every_answer_is_true_and_they_are_balanced(source, tmp_path_factory, seed):
    out = tmp_path_factory.mktemp("out") / "made.json"
    generate_file([source], out, 160, seed)
    records, places = json.loads(out.read_text()), Counter()
    assert {record["topic"] for record in records} == set(TOPICS)
    for record, example in zip(records, read(out, parse_labelled), strict=True):
        question, answer = example.question, example.labels.answer
        assert {answer} == _right_answers(question), question
        assert record["provenance"].startswith("model-labelled")
        gold = [example.paragraphs[index].title for index in example.gold()]
        assert len(gold) == 2 and {p.title for p in example.paragraphs if p.title in question} == set(gold)
        sentences = (0, 2) if record["topic"] == "sizes" else (0,)
        assert set(example.labels.facts) == {(title, index) for title in gold for index in sentences}
        places[sorted(gold, key=question.index).index(answer) if answer in gold else answer] += 1
    assert places["yes"] == places["no"] > 0 and places[0] == places[1] > 0


def test_a_seed_decides_the_bytes_and_only_its_own_output_is_replaced(source, tmp_path, capsys):
    out, made = tmp_path / "made.json", []
    for seed in (1, 2, 1):
        arguments = ["generate", source, "--out", str(out), "--count", "10", "--seed", str(seed)]
        assert "wrote 10 model-labelled questions" in CliRunner().invoke(app, arguments).stderr
        made.append(out.read_bytes())
    assert made[0] == made[2] != made[1]
    with pytest.raises(UserError, match="exists and is not a file that amgn generate wrote"):
        generate_file([str(out)], type(out)(source), 10, 0)
    (tmp_path / "dull.json").write_text('[{"question": "Why?", "context": [["Notes", ["Buy milk."]]]}]')
    with pytest.raises(UserError, match="no question can be made"):
        generate_file([str(tmp_path / "dull.json")], out, 10, 0)
    assert out.read_bytes() == made[0] and len(list(tmp_path.iterdir())) == 2
    generate_file([source], out, 10**9, 0)
    assert "give fewer than the 1,000,000,000" in capsys.readouterr().err


def _readings(title, *sentences):
    subject = read_subject(Paragraph(title, sentences))
    found = ((m, m.read(subject)) for m in MEASURES if subject and subject.kind in m.kinds)
    return {m.less[0].split()[-1 if not m.verb else -2]: reading.value for m, reading in found if reading}


@pytest.mark.parametrize(
    ("title", "sentences", "expected"),
    [
        (
            "Al Bo",
            ["Al Bo (4 May 1901 in Rome \u2013 1977) was a poet of Rome."],
            {"born": (1901, 5, 4), "died": (1977,)},
        ),
        ("Al Bo", ["Al Bo (c. 1525\u20131580) was a poet of Rome."], {}),
        (
            "Al Bo",
            ["Al Bo (born 1950) is a Danish poet, actor and boxer."],
            {"born": (1950,), "professions": (3,)},
        ),
        ("Ulm (film)", ["Ulm is a 1969 drama film.", "It was released in 1971."], {}),
        ("Ulm", ["Ulm is a rock band from Leeds, formed in 1992."], {"formed": (1992,)}),
        ("Ulm", ["Ulm is a rock band whose label was founded in 1992."], {}),
        ("Ulm discography", ["Ulm is a rock band formed in 1992."], {}),
        (
            "Ulm",
            ["Ulm is a band.", "It consists of Al Bo (drums), Cy Du and singer Ed Fa."],
            {"members": (3,)},
        ),
        ("Ulm", ["Ulm was a duo of concerts."], {}),
        ("Ulmus", ["Ulmus is a genus of 30\u201340 species."], {}),
        ("Ulmus", ["Ulmus is a genus of twenty-two species."], {}),
        ("Ulm", ["Ulm is a town.", "The population was 4,905 at the 2010 census."], {"inhabitants": (4905,)}),
        ("Ulm", ["Ulm is a town.", "Its metropolitan area has a population of 90,000."], {}),
        ("Ulm", ["Ulm is a hotel.", "It lies below the summit at a height of 2,650 m."], {}),
        ("Ulm", ["Ulm is a hotel.", "It has a lamp, stretching over four stories."], {}),
        ("Ulm", ["Ulm is a landmark 47-storey hotel."], {"floors": (47,)}),
        ("Ulm", ["Ulm is a river, 135 mi (217 km) long."], {}),
        ("Ulm", ["Ulm is a river in Idaho, 135 mi (217 km) long."], {"shorter": (135,)}),
    ],
)
def test_a_measure_is_read_only_where_it_is_plainly_the_subjects(title, sentences, expected):
    assert _readings(title, *sentences) == expected


@pytest.mark.parametrize(
    ("description", "nationality"),
    [
        ("Danish poet", ("Danish",)),
        ("American born poet", ()),
        ("Danish-American poet", ()),
        ("American football coach and poet", ()),
    ],
)
def test_a_nationality_must_be_plain(description, nationality):
    subject = read_subject(Paragraph("Al Bo", (f"Al Bo (born 1950) is an {description}.",)))
    assert subject.traits["nationality"] == nationality


def test_nothing_is_denied_that_the_paragraph_hints_at():
    subject = read_subject(
        Paragraph("Al Bo", ("Al Bo (born 1950) is an English boxer.", "He sang in France."))
    )
    assert subject.lacks("nationality", "Danish") and subject.lacks("occupation", "poet")
    assert not any(subject.lacks("nationality", value) for value in ("English", "British", "French"))
    assert not subject.lacks("occupation", "singer")


@settings(max_examples=50, deadline=None, derandomize=True)
@given(title=samples.messy_text, rest=samples.messy_text, later=samples.messy_text)
def test_messy_paragraphs_raise_nothing(title, rest, later):
    found = _readings(title, f"{title} is a 1969 film by {rest}", later)
    assert found in ({}, {"released": (1969,)})
