from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.data.records import parse_unlabelled
from amgn.features.nodes import Nodes
from amgn.nn.output import ReaderOutput
from amgn.readers.amgn.config import AMGNConfig
from amgn.readers.decoding import best_span, best_token_spans, decode
from amgn.text.words import is_blank
from amgn_train.recipe_loading import load_recipe
from tests import samples

CONTEXT = [
    ["A &amp; B", ["It is 5\xa0km.", "", " Far."]],
    ["Rome", ["Rome is old."]],
    ["Paris", ["Paris is big."]],
]


def ruled(**rules):
    return AMGNConfig(rules=rules)


def prepared(context, question="It is?"):
    example = parse_unlabelled("id", {"question": question, "context": context})
    features = samples.featurizer()(example, example.readable())
    length = len(features.input_ids)
    return (
        example,
        features,
        ReaderOutput(torch.zeros(length), torch.zeros(length), torch.eye(3)[0], torch.zeros(30)),
    )


def test_the_answer_and_the_titles_are_the_files_own_text():
    example, features, output = prepared(CONTEXT)
    text = example.paragraphs[0].layout()[0]
    output.start[features.char_end.index(text.index("5") + 1)] = 9
    output.end[features.char_end.index(text.index("km") + 2)] = 9
    output.start[1] = output.end[1] = 50  # In the question.
    output.support[0] = 1
    prediction = decode(Nodes(example, features), output, AMGNConfig())
    assert (prediction.answer, prediction.supporting_facts) == ("5\xa0km", (("A &amp; B", 0),))
    assert (
        decode(Nodes(example, features), output._replace(answer_type=torch.eye(3)[2]), AMGNConfig()).answer
        == "no"
    )


def test_a_span_keeps_to_one_paragraph_and_to_its_length():
    example, features, output = prepared(CONTEXT)
    first = features.token_paragraph.index(1)
    output.start[first - 1], output.end[first], output.start[first], output.end[first + 3] = 9, 9, 5, 10
    assert decode(Nodes(example, features), output, ruled(max_answer_tokens=3)).answer == "Rome: Rome is"
    assert decode(Nodes(example, features), output, ruled(max_answer_tokens=1)).answer == "Rome"


@pytest.mark.parametrize(
    ("logits", "paragraphs", "expected"),
    [
        ([-3, -2, -1, -4], None, [("Rome", 0)]),
        ([1, 2, -1, 3], None, [("A &amp; B", 0), ("A &amp; B", 2), ("Paris", 0)]),
        ([1, 2, -1, -3], 2, [("A &amp; B", 0), ("A &amp; B", 2), ("Rome", 0)]),
        ([-1, 3, 1, 2], 2, [("A &amp; B", 2), ("Paris", 0)]),
    ],
)
def test_which_sentences_are_cited(logits, paragraphs, expected):
    example, features, output = prepared(CONTEXT)
    output.support[:4] = torch.tensor(logits)
    output = output._replace(answer_type=torch.eye(3)[1])  # "yes" has no sentence of its own.
    assert (
        list(decode(Nodes(example, features), output, ruled(cited_paragraphs=paragraphs)).supporting_facts)
        == expected
    )


@given(context=samples.messy_context, seed=st.integers(0, 99))
def test_any_logits_give_real_text_and_real_sentences(context, seed):
    torch.manual_seed(seed)
    example, features, output = prepared(context)
    output = output._replace(
        **{name: torch.randn_like(getattr(output, name)) - 2 for name in ("start", "end", "support")}
    )
    prediction = decode(Nodes(example, features), output, AMGNConfig())
    assert prediction.answer and any(prediction.answer in p.layout()[0] for p in example.paragraphs)
    real = {
        (title, i) for title, sentences in context for i, text in enumerate(sentences) if not is_blank(text)
    }
    assert prediction.supporting_facts and set(prediction.supporting_facts) <= real
    assert (prediction.source.paragraph, prediction.source.sentence) in {
        (evidence.paragraph, evidence.sentence) for evidence in prediction.evidence
    }


def test_the_selectors_pairs_share_the_vote_and_the_answers_paragraph_is_cited():
    example, features, output = prepared(CONTEXT)
    output.support[:4] = torch.tensor([1.0, -1, 2, 3])
    pairs = {frozenset({0, 1}): 0.9, frozenset({1, 2}): 0.01, frozenset({0, 2}): 0.09}

    def cited(answer_paragraph):
        peak = 9 * (torch.arange(len(output.start)) == features.token_paragraph.index(answer_paragraph) + 1)
        answered = output._replace(start=peak.float(), end=peak.float())
        prediction = decode(Nodes(example, features), answered, ruled(cited_paragraphs=2), pairs)
        return [evidence.paragraph for evidence in prediction.evidence]

    assert (cited(1), cited(2)) == ([0, 1], [0, 2])


def pointing(features, text, first, last):
    """Logits for the tokens that hold these two characters of the first paragraph's `text`."""
    tokens = list(zip(features.token_paragraph, features.char_start, features.char_end, strict=True))
    return {
        name: 20 * torch.tensor([float(p == 0 and start <= text.index(at) < end) for p, start, end in tokens])
        for name, at in (("start", first), ("end", last))
    }


def test_an_answer_is_whole_words_however_many_tokens_they_are():
    key = "7f3a9c1e42bd4e07a6d193c5e8f0b27a"
    example, features, output = prepared([["Key", [f"It is {key} now."]]])
    assert len(features.input_ids) > 30
    output = output._replace(**pointing(features, example.paragraphs[0].layout()[0], "3a9", "8f0"))
    assert decode(Nodes(example, features), output, ruled(max_answer_tokens=1)).answer == key


@pytest.mark.parametrize("paragraphs", [None, 1, 2])
def test_the_answers_sentences_are_cited_whatever_their_scores(paragraphs):
    example, features, output = prepared(CONTEXT)
    output = output._replace(**pointing(features, example.paragraphs[0].layout()[0], "km", "Far"))
    output.support[:4] = torch.tensor([-5.0, -9, 3, 2])
    prediction = decode(Nodes(example, features), output, ruled(cited_paragraphs=paragraphs))
    assert prediction.answer == "km. Far" and prediction.supporting_facts[:2] == (
        ("A &amp; B", 0),
        ("A &amp; B", 2),
    )
    assert len({evidence.paragraph for evidence in prediction.evidence}) == (paragraphs or 3)


@pytest.mark.parametrize(
    ("question", "polar"), [("When is it shut?", False), ("When it rains, is it shut?", True)]
)
def test_yes_or_no_does_not_answer_a_question_word(question, polar):
    example, features, output = prepared(CONTEXT, question)
    prediction = decode(Nodes(example, features), output._replace(answer_type=torch.eye(3)[2]), AMGNConfig())
    assert (prediction.answer == "no") == (prediction.source is None) == polar


@given(seed=st.integers(0, 999), length=st.integers(1, 20), most=st.integers(1, 25))
def test_a_batch_of_best_spans_equals_each_alone(seed, length, most):
    torch.manual_seed(seed)
    position, (first, last) = torch.arange(length), torch.randint(length, (2, 3, 1)).sort(0).values
    allowed, (start, end) = (first <= position) & (position <= last), torch.randn(2, 3, length)
    alone = [
        best_span(*row, ruled(max_answer_tokens=most).rules)
        for row in zip(torch.where(allowed, position, -1), start, end, strict=True)
    ]
    assert best_token_spans(allowed, start, end, most).tolist() == list(map(list, alone))


@pytest.mark.parametrize(
    ("question", "answer", "probabilities", "cited"),
    [
        ("How far?", 1, [0.2, 0.1, 0.9, 0.6], [1]),
        ("How far?", 1, [0.4, 0.1, 0.9, 0.6], [0, 1]),
        ("Which?", 1, [0.8, 0.1, 0.9, 0.6], [1]),  # The second has no word of the question.
        ("Which?", 1, [0.6, 0.1, 0.9, 0.8], [0, 1, 2]),
        ("Is it old?", None, [0.1, 0.1, 0.9, 0.1], [1]),
    ],
)
def test_a_paragraph_beyond_the_likeliest_pair_needs_more(question, answer, probabilities, cited):
    example, features, output = prepared(CONTEXT)
    output.support[:4] = torch.tensor(probabilities).logit()
    peak = 9.0 * (torch.arange(len(output.start)) == features.token_paragraph.index(answer or 0) + 1)
    output = output._replace(start=peak, end=peak)
    pairs = {frozenset({0, 1}): 0.98, frozenset({1, 2}): 0.01, frozenset({0, 2}): 0.01}
    nodes = Nodes(replace(example, question=question), features)
    assert (
        list(
            decode(
                nodes,
                output,
                ruled(partner_threshold=0.375, further_threshold=0.7, partner_on_topic=True),
                pairs,
            ).cited_indices
        )
        == cited
    )


@pytest.mark.parametrize(
    ("question", "closed"),
    [
        ("Does holiday roll over?", True),
        ("Do both A and B have a head or an editor?", True),
        ("Is Rome or Paris older?", False),
        ("Can you name the river?", False),
        ("Is it known where Rome is?", False),
        ("Island of Rome?", False),
    ],
)
def test_a_closed_question_gets_yes_or_no(question, closed):
    example, features, output = prepared(CONTEXT)
    output = output._replace(answer_type=torch.tensor([3.0, 0, 1]))
    prediction = decode(Nodes(replace(example, question=question), features), output, AMGNConfig())
    assert (prediction.answer == "no") == prediction.is_yes_or_no == closed


@pytest.mark.parametrize(("cost", "last"), [(0.0, 9), (0.1, 1), (0.05, 9)])
def test_only_the_first_few_words_of_a_span_cost(cost, last):
    start, end = 9 * torch.eye(10)[0], 9 * torch.eye(10)[1] + 9.3 * torch.eye(10)[9]
    assert best_span(torch.arange(10), start, end, ruled(word_cost=cost).rules) == (0, last)


def test_the_papers_recipe_decodes_by_the_logits_alone():
    example, features, output = prepared(CONTEXT, "Is it far?")
    text, config = example.paragraphs[0].layout()[0], load_recipe("paper").reader
    output = output._replace(**pointing(features, text, "Far", "Far"))
    output.support[:4] = torch.tensor([-1.0, -9, 3, 0.1])
    prediction = decode(Nodes(example, features), output, config)
    token = int(output.start.argmax())
    assert prediction.answer == text[features.char_start[token] : features.char_end[token]] != "Far"
    assert prediction.supporting_facts == (("Rome", 0), ("Paris", 0))
    ours = decode(Nodes(example, features), output, AMGNConfig())
    assert ours.is_yes_or_no and not config.rules.recase
