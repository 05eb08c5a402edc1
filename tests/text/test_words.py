"""Whole words, and the case of a question."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amgn.data.example import Example, Paragraph
from amgn.features.casing import recase
from amgn.text.sentences import tame
from amgn.text.words import number_words, whole_words
from tests import samples


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("the Wa[rs]aw pact", "Warsaw"),
        ("[it cost 1,2]34.50.", "it cost 1,234.50"),
        ("at 5:[30] pm", "5:30"),
        ("[O]'Brien's", "O'Brien"),
        ("[Rome]-based", "Rome"),
        ("[Me]\u0301lnik", "Me\u0301lnik"),
        ("[श्र]ीनिवास was", "श्रीनिवास"),
        ("[東京]は首都", "東京"),
        ("see (https://[example].org/a?b=1).", "https://example.org/a?b=1"),
        ("ask [ana].ruiz@example.org.", "ana.ruiz@example.org"),
        ("id [3f25]04e0-4f89-11d3-9a0c-0305e82c3301", "3f2504e0-4f89-11d3-9a0c-0305e82c3301"),
    ],
)
def test_a_span_is_widened_to_whole_words(marked, expected):
    text = marked.replace("[", "").replace("]", "")
    assert text[slice(*whole_words(text, marked.index("["), marked.index("]") - 1))] == expected


def test_words_are_counted_by_spaces_and_leap_over_what_was_cut():
    tokens = [(-1, 0, 0), (0, 0, 1), (0, 1, 2), (0, 3, 4), (0, 9, 10), (1, 0, 1)]
    special, a, b, c, after_cut, next_paragraph = number_words({0: "ab c cut d", 1: "e"}, tokens)
    assert (special, b - a, c - a) == (-1, 0, 1) and min(after_cut - c, next_paragraph - after_cut) > 10**6


@given(st.lists(st.sampled_from(["*" * 50, "a" * 90, "(.", "Rome", " ", "_"]), max_size=9).map("".join))
def test_taming_keeps_offsets_and_spaces_and_leaves_no_long_run(text):
    tamed = tame(text)
    assert list(map(len, tamed.split(" "))) == list(map(len, text.split(" "))) and "*" * 6 not in tamed


PARAGRAPHS = (
    Paragraph("The Who", ("The Who played for NASA in the US.", "Ian McEwan heard the band in Straße 9.")),
    Paragraph("Band of Joy", ("It is a band.",)),
)


@pytest.mark.parametrize(
    "question",
    [
        "Which band did Ian McEwan hear in Straße 9?",
        "Was Band of Joy at NASA in June? Tell me.",
        "Where is the drummer who knew McEwan?",
    ],
)
@pytest.mark.parametrize("typed", [str, str.upper, str.lower, str.title, str.swapcase])
def test_a_question_is_spelt_as_its_paragraphs_are(question, typed):
    assert recase(Example("", typed(question), PARAGRAPHS)).question == question


@given(context=samples.messy_context, question=samples.messy_text | st.text("aİ\u0131Iß\u017fǅΣς\u0301 .?"))
def test_no_case_of_a_question_matters(context, question):
    example = Example("", question, tuple(Paragraph(title, tuple(sentences)) for title, sentences in context))
    spelt = {recase(replace(example, question=typed(question))) for typed in (str, str.upper, str.lower)}
    assert spelt == {recase(recase(example))}
