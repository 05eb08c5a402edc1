import json
from collections import Counter
from itertools import combinations_with_replacement

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.data.records import parse_labelled
from amgn.errors import UserError
from amgn.features.spans import TextSpans
from amgn.features.tokens import PairEncoder
from amgn.prediction import Quote
from amgn.readers.decomprc import pointers, routes
from amgn.readers.decomprc.data import pointer_row, question_passage, settled_truths
from amgn.readers.decomprc.labels import parse_decomposition, read_decompositions
from amgn.readers.decomprc.operations import compare, judge
from amgn.readers.decomprc.plans import plan
from amgn.readers.decomprc.scorer import Scorer, collate_routes, describe
from tests import samples

CONTEXT = [
    ["Seine", ["It crosses Paris.", " It ends at Le Havre."]],
    ["Paris", ["It was founded in 250.", " It is a big city."]],
    ["Oslo", ["It was founded in 1040.", " It is a cold city."]],
]


def example(question, answer="no"):
    facts = [["Paris", 0], ["Oslo", 0]]
    return parse_labelled(
        "id", {"question": question, "answer": answer, "context": CONTEXT, "supporting_facts": facts}
    )


def marked(question, kind, *spans):
    return parse_decomposition("id", {"question": question, "type": kind, "spans": list(spans)}).pointers


def take(route, question, spans, answers):
    """Follow a route with a reader that knows `answers`: sub-question -> [(paragraph, text, probability)]."""
    asked = example(question)

    def reading(paragraph, text, probability, yes=0.0):
        start = asked.paragraphs[paragraph].layout()[0].index(text)
        quote = Quote(**TextSpans(asked, paragraph).between(start, start + len(text)))
        return routes.Reading(quote, probability, (0.9, yes / 10, (1 - yes) / 10))

    def read(asks):
        return [[reading(*found) for found in answers[a.question] if found[0] in a.paragraphs] for a in asks]

    started = routes.BY_NAME[route](routes.Ask(asked, question, [0, 1, 2]), marked(question, route, *spans))
    return routes.follow([started], read)[0]


def chain(outcome):
    return [(step.question, step.text) for step in outcome.steps]


def test_a_bridge_puts_the_first_answer_into_the_second_question():
    answers = {
        "Which river crosses Paris?": [(0, "Seine", 0.8), (1, "Paris", 0.1)],
        "Where does Seine end?": [(0, "Le Havre", 0.5)],
    }
    question = "Where does the river that crosses Paris end?"
    outcome = take("bridge", question, ["the river that crosses Paris", "river"], answers)
    assert chain(outcome) == [("Which river crosses Paris?", "Seine"), ("Where does Seine end?", "Le Havre")]
    assert outcome.answer.text == "Le Havre" and outcome.answer.source.sentence == 1


def test_an_intersection_is_the_answer_that_both_conditions_give():
    question = "Which city is cold and was founded by a king?"
    answers = {
        "Which city is cold?": [(0, "Le Havre", 0.9), (2, "Oslo", 0.4)],
        "Which city was founded by a king?": [(1, "Paris", 0.9), (2, "Oslo", 0.1)],
    }
    outcome = take("intersection", question, ["is cold"], answers)
    assert (outcome.answer.text, outcome.answer.confidence) == ("Oslo", pytest.approx(0.2))
    assert (
        take("intersection", question, ["is cold"], {key: found[:1] for key, found in answers.items()})
        is None
    )


def test_a_comparison_asks_each_entitys_paragraph_and_applies_an_operation():
    dates = [(1, "250", 0.5), (2, "1040", 0.9)]
    answers = {"When was Oslo founded?": dates, "When was Paris founded?": dates}
    outcome = take("comparison", "Which was founded first, Oslo or Paris?", ["Oslo", "Paris"], answers)
    assert chain(outcome) == [("When was Oslo founded?", "1040"), ("When was Paris founded?", "250")]
    assert (outcome.answer.text, outcome.operation) == ("Paris", "which is smaller")

    answers = {"Are Oslo cold?": [(2, "cold", 0.1, 0.9)], "Are Paris cold?": [(1, "big", 0.1, 0.2)]}
    outcome = take("comparison", "Are both Oslo and Paris cold?", ["Oslo", "Paris"], answers)
    assert [step.text for step in outcome.steps] == ["yes", "no"]
    assert outcome.answer[:2] == ("no", pytest.approx(1 - 0.9 * 0.2))


@pytest.mark.parametrize(
    ("question", "asked", "first", "second", "expected"),
    [
        ("Who is older, Ann or Bob?", "When was Ann born?", "May 3, 1950", "2 May 1950", "Bob"),
        ("Who is younger, Ann or Bob?", "When was Ann born?", "June 1950", "2 May 1950", "Ann"),
        ("Who is younger, Ann or Bob?", "When was Ann born?", "1950", "2 May 1950", None),
        ("Who died first, Ann or Bob?", "When did Ann die?", "1800", "in Rome", None),
        ("Was Ann born before Bob?", "When was Ann born?", "1950", "1960", "yes"),
        ("Which has more members, Ann or Bob?", "How many members does Ann have?", "four", "12", "Bob"),
        ("Which has fewer fans, Ann or Bob?", "How many fans does Ann have?", "1.2 million", "9,000", "Bob"),
        ("Is Ann taller than Bob?", "How tall is Ann?", "170 cm", "180 cm", "no"),
        ("Are Ann and Bob from the same country?", "What is the country of Ann?", "Peru", "peru.", "yes"),
        ("Do Ann and Bob have different jobs?", "What is the jobs of Ann?", "poet", "cook", "yes"),
        ("Were Ann and Bob born in the same year?", "When was Ann born?", "May 1950", "June 1950", "yes"),
        (
            "What do Ann and Bob have in common?",
            "What is Ann?",
            "a Danish film director",
            "film director",
            "film director",
        ),
        ("Ann and Bob both play what?", "Ann play what?", "the harp", "the lute", None),
    ],
)
def test_operations_on_text(question, asked, first, second, expected):
    planned = plan(question, marked(question, "comparison", "Ann", "Bob"))
    assert (planned.questions[0], compare(planned, first, second)) == (asked, expected)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Are Ann and Bob both poets?", ("no", 0.82)),
        ("Is either Ann or Bob a poet?", ("yes", 0.92)),
        ("Which is a poet, Ann or Bob?", ("Bob", 0.72 / 0.74)),
    ],
)
def test_operations_on_truths(question, expected):
    found = judge(plan(question, marked(question, "comparison", "Ann", "Bob")), 0.2, 0.9)
    assert found == (expected[0], pytest.approx(expected[1]))


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Are Oslo and Paris both cities?", "yes", [(2, True), (1, True)]),
        ("Are Oslo and Paris both cold?", "no", [(1, False)]),
        ("Which is cold, Paris or Oslo?", "Oslo", [(1, False), (2, True)]),
        ("Which is older, Paris or Oslo?", "Paris", []),
    ],
)
def test_the_sub_answers_that_a_gold_answer_settles(question, answer, expected):
    assert [found[1:] for found in settled_truths(example(question, answer))] == expected


@given(seed=st.integers(0, 999))
def test_pointers_are_the_best_that_keep_their_order(seed):
    torch.manual_seed(seed)
    logits = torch.randn(3, 5)
    best = max(combinations_with_replacement(range(5), 3), key=lambda at: float(logits[range(3), at].sum()))
    assert pointers.in_order(logits) == list(best)


def test_every_packaged_label_survives_tokens_and_pointing():
    labels, encode = read_decompositions(None), PairEncoder(samples.tokenizer().backend_tokenizer, 256)
    assert min(Counter(label.route for label in labels)[route] for route in pointers.ROUTES) >= 20
    for label in (label for label in labels if label.pointers):
        tokens = pointer_row(encode, label).decomposition[1:][pointers.columns(label.route)]
        offsets = question_passage(encode, label.question).encoded.offsets
        logits = torch.eye(len(offsets))[tokens]
        assert pointers.point(label.route, label.question, offsets, logits) == label.pointers


def letters(text):
    return "".join(filter(str.isalnum, text)).lower()


@given(question=samples.messy_text, data=st.data())
def test_any_pointers_give_sub_questions(question, data):
    at = sorted(data.draw(st.lists(st.integers(0, len(question)), min_size=4, max_size=4)))
    first, second = pointers.intersection_questions(question, at[:2])
    # Each sub-question keeps the words that were pointed to for it.
    assert letters(first) == letters(question[: at[1]])
    assert letters(second).endswith(letters(question[at[1] :]))
    assert letters(question[at[1] : at[2]]) in letters(pointers.bridge_question(question, at[:3]))
    for text, entity in zip(plan(question, at).questions, (at[:2], at[2:]), strict=True):
        assert letters(question[slice(*entity)]) in letters(text)
    assert "Zed" in pointers.bridged_question(question, at[:3], "Zed")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"type": "chain"}, "must be one of original, bridge"),
        ({"type": "bridge", "spans": ["Rome"]}, "the description and its head word"),
        ({"type": "bridge", "spans": ["Rome", "Oslo"]}, "'Oslo' is not whole words of 'Rome'"),
        ({"type": "comparison", "spans": ["Oslo", "Rome"]}, "'Rome' is not whole words"),
        ({"type": "intersection", "spans": ["Rom"]}, "'Rom' is not whole words"),
    ],
)
def test_a_bad_label_is_named(tmp_path, record, cause):
    (tmp_path / "labels.jsonl").write_text(json.dumps({"question": "Is Rome or Oslo older?", **record}))
    with pytest.raises(UserError, match=f"record 1.*{cause}"):
        read_decompositions(tmp_path / "labels.jsonl")


def test_the_scorer_learns_to_prefer_the_route_that_is_right():
    question = "Where does the river that crosses Paris end?"
    answers = {
        question: [(1, "Paris", 0.9)],
        "Which river crosses Paris?": [(0, "Seine", 0.8)],
        "Where does Seine end?": [(0, "Le Havre", 0.5)],
    }
    outcomes = {
        "original": take("original", question, [], answers),
        "bridge": take("bridge", question, ["the river that crosses Paris", "river"], answers),
    }
    rows = [describe(question, route, 0.5, outcomes) for route in outcomes]
    rows[1].f1 = 100
    torch.manual_seed(0)
    scorer, batch = Scorer(), collate_routes(rows, samples.CPU)
    optimizer = torch.optim.Adam(scorer.parameters(), 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        scorer.loss(scorer(batch), batch).sum().backward()
        optimizer.step()
    assert scorer(batch).sigmoid().tolist() == pytest.approx([0, 1], abs=0.05)
