import pytest
from hypothesis import given
from hypothesis import strategies as st

from amgn.data.example import Paragraph
from amgn.data.records import parse_labelled, parse_unlabelled
from amgn.errors import UserError
from amgn.features.features import DROPPED, NO_SPAN, report_dropped
from amgn.features.tokens import PairEncoder, share
from amgn.text.words import is_blank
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


FILLER = [f" The hall was painted in {1800 + n}." for n in range(60)]


def read_text(features):
    return samples.tokenizer().decode(features.input_ids).lower()


@pytest.mark.parametrize("joined", [False, True], ids=["sentences", "one sentence"])
@pytest.mark.parametrize("at", [30, 60])
def test_a_paragraph_that_is_cut_keeps_what_the_question_asks_about(at, joined):
    sentences = ["It is a town.", *FILLER[:at], " Its river is the Tiber.", *FILLER[at:]]
    sentences, fact = (["".join(sentences)], 0) if joined else (sentences, at + 1)
    example, features = featurize([["Rome", sentences]], "Tiber", [("Rome", fact)], question="Which river?")
    assert answer_place(example, features)[2] == "Tiber" and features.dropped[0] > 0
    assert features.sentence_index[0] == 0 and sum(features.support) == 1 and len(features.input_ids) <= 256


def test_a_paragraph_that_is_cut_keeps_the_sentence_that_names_another():
    context = [["Ana", ["She paints.", *FILLER, " She lives in Rome."]], ["Rome", ["It is old."]]]
    assert featurize(context, facts=[("Ana", 61)])[1].dropped[-1] == 0


@pytest.mark.parametrize("form", ["{0} Which river is in Rome?", "{0} Name the river of Rome. {0}"])
def test_a_question_that_is_cut_keeps_what_asks(form):
    question = form.format("It was a cold day and we could not agree. " * 40)
    _, features = featurize([["Rome", ["Its river is the Tiber."]]], question=question)
    asked = samples.tokenizer().decode(features.input_ids[slice(*features.question)]).lower()
    assert "river" in asked and "rome" in asked and "tiber" in read_text(features)


def test_a_selector_sees_the_same_question_beside_each_paragraph_and_its_relevant_end():
    paragraphs = [Paragraph("Rome", ("Old.",)), Paragraph("Paris", (*FILLER, "Its river is the Seine."))]
    encode = PairEncoder(samples.tokenizer().backend_tokenizer, 128)
    short, long = encode.each("We could not agree. " * 30 + "Which river?", paragraphs)
    assert (
        short.question == long.question and short.ids[: short.question.stop] == long.ids[: long.question.stop]
    )
    assert "seine" in samples.tokenizer().decode(long.ids).lower()


def test_the_sentence_cap_keeps_the_relevant_ones_and_no_token_is_without_a_node():
    context = [["Rome", ["It is old.", *FILLER[:5], " Its river is the Tiber."]]]
    _, features = featurize(context, question="Which river?", settings=("graph.max_sentences=3",))
    assert features.sentence_index == [0, 1, 6] and features.dropped[2] == 4
    in_nodes = sum(
        end - start for start, end in zip(features.sentence_start, features.sentence_end, strict=True)
    )
    assert in_nodes == features.token_paragraph.count(0)


def test_a_title_with_an_endless_entity_is_refused():
    with pytest.raises(UserError, match="over the limit of 100 digits"):
        featurize([[f"&#{'1' * 5000};", ["Text."]]])


def test_a_truncated_answer_has_no_span_and_is_counted():
    context = [["Long", ["word " * 400, " Rome."]], ["Last", ["Short."]]]
    _, features = featurize(context, "Rome", [("Long", 1), ("Last", 0), ("Last", 9)])
    dropped = dict(zip(DROPPED, features.dropped, strict=True))
    assert features.answer == [0, NO_SPAN, NO_SPAN] and len(features.input_ids) <= 256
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
