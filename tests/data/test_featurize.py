import pytest
from hypothesis import given
from hypothesis import strategies as st

from amgn.data.dropped import report_dropped
from amgn.data.example import is_blank
from amgn.data.features import DROPPED, NO_SPAN
from amgn.data.records import parse_labelled, parse_unlabelled
from amgn.data.tokens import share
from tests import samples


def featurize(context, answer="x", facts=(), settings=(), question="Which?"):
    record = {"question": question, "context": context, "answer": answer, "supporting_facts": list(facts)}
    example = parse_labelled("id", record)
    return example, samples.featurizer(*settings)(example, example.readable())


def answer_place(example, features):
    """The paragraph's title, the text before the answer, and the answer."""
    _, first, last = features.answer
    paragraph = example.paragraphs[features.token_paragraph[first]]
    text, start = paragraph.layout()[0], features.char_start[first]
    return paragraph.title, text[:start], text[start : features.char_end[last]]


@given(lengths=st.lists(st.integers(0, 50), max_size=6), budget=st.integers(0, 120))
def test_the_budget_is_used_fully_and_the_longest_are_cut_first(lengths, budget):
    kept = share(lengths, budget)
    assert sum(kept) == min(budget, sum(lengths))
    assert all(
        k == length or (k < length and k >= max(kept) - 1) for k, length in zip(kept, lengths, strict=True)
    )


def test_the_answer_is_a_whole_word_in_a_supporting_sentence():
    context = [["Other", ["Rome here."]], ["Gold", ["Rome first.", " Romeo, then Rome again."]]]
    found = answer_place(*featurize(context, "Rome", [("Gold", 1)]))
    assert found == ("Gold", "Gold: Rome first. Romeo, then ", "Rome")


def test_an_answer_across_sentences_is_found():
    assert answer_place(*featurize([["T", ["It is St.", " Paul."]]], "St. Paul", [("T", 0)]))[2] == "St. Paul"


def test_a_truncated_answer_has_no_span_and_is_counted():
    context = [["Long", ["word " * 400, " Rome."]], ["Last", ["Short."]]]
    _, features = featurize(context, "Rome", [("Long", 1), ("Last", 0), ("Last", 9)])
    dropped = dict(zip(DROPPED, features.dropped, strict=True))
    assert features.answer == [0, NO_SPAN, NO_SPAN] and len(features.input_ids) == 256
    assert features.support == [0, 1]  # The last paragraph survives.
    assert dropped.pop("tokens cut") > 150
    assert {k: v for k, v in dropped.items() if v} == {
        "sentences cut": 1,
        "answers not in the text": 1,
        "facts not in the text": 2,
    }
    assert "2 sentences cut (2 questions)" in report_dropped([features.dropped] * 2)


def test_blank_sentences_keep_their_index():
    _, features = featurize([["T", ["", "One.", " \xa0", " Two."]]], "Yes", [("T", 3)])
    assert (features.sentence_index, features.support, features.answer) == (
        [1, 3],
        [0, 1],
        [1, NO_SPAN, NO_SPAN],
    )


def test_the_caps_take_from_every_paragraph_alike():
    context = [[title, [f" Item {n}." for n in range(4)]] for title in ("Aa", "Bb")]
    _, features = featurize(context, settings=("graph.max_sentences=4", "graph.max_entities=5"))
    assert features.sentence_index == [0, 1, 0, 1] and len(features.entity_start) == 5
    assert features.dropped[2:4] == [4, 5]


def test_no_break_spaces_and_html_entities_look_plain_to_the_model():
    plain = featurize([["A & B", ["Rome is 5 km away."]]], question="How far?")[1]
    assert featurize([["A &amp; B", ["Rome\xa0is 5\u2009km away."]]], question=" How\xa0far? ")[1] == plain


def test_special_tokens_in_the_text_stay_text():
    assert featurize([["T", ["a [SEP] b [PAD]"]]])[1].input_ids.count(2) == 2


@given(context=samples.messy_context, length=st.sampled_from([32, 256]))
def test_nodes_lie_inside_the_sentences_that_they_name(context, length):
    example = parse_unlabelled("id", {"question": "Where is Rome? " * 5, "context": context})
    features = samples.featurizer(f"reader.max_length={length}")(example, example.readable())
    assert len(features.input_ids) <= length
    sentences = list(
        zip(features.sentence_start, features.sentence_end, features.sentence_index, strict=True)
    )
    assert sentences
    for start, end, index in sentences:
        (paragraph,) = set(features.token_paragraph[start:end])
        assert not is_blank(example.paragraphs[paragraph].sentences[index])
        assert features.char_end[end - 1] <= example.paragraphs[paragraph].layout()[1][index][1]
    for start, end in zip(features.entity_start, features.entity_end, strict=True):
        assert any(first <= start < end <= last for first, last, _ in sentences)


@pytest.mark.parametrize("example", samples.examples(), ids=lambda example: example.id)
def test_the_bundled_sample_has_its_answers_and_facts(example):
    features = samples.featurizer()(example, example.readable())
    assert not any(features.dropped) and sum(features.support) == 2
    assert (
        example.labels.answer in ("yes", "no") or answer_place(example, features)[2] == example.labels.answer
    )
