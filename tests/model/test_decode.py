import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.data.example import is_blank
from amgn.data.nodes import Nodes
from amgn.data.records import parse_unlabelled
from amgn.decode import decode
from amgn.nn.output import ReaderOutput
from amgn.readers.amgn.config import AMGNConfig
from tests import samples

CONTEXT = [
    ["A &amp; B", ["It is 5\xa0km.", "", " Far."]],
    ["Rome", ["Rome is old."]],
    ["Paris", ["Paris is big."]],
]


def prepared(context):
    example = parse_unlabelled("id", {"question": "Where?", "context": context})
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
    output.support[1] = 1
    prediction = decode(Nodes(example, features), output, AMGNConfig())
    assert (prediction.answer, prediction.supporting_facts) == ("5\xa0km", (("A &amp; B", 2),))
    assert (
        decode(Nodes(example, features), output._replace(answer_type=torch.eye(3)[2]), AMGNConfig()).answer
        == "no"
    )


def test_a_span_keeps_to_one_paragraph_and_to_its_length():
    example, features, output = prepared(CONTEXT)
    first = features.token_paragraph.index(1)
    output.start[first - 1], output.end[first], output.start[first], output.end[first + 3] = 9, 9, 5, 10
    assert decode(Nodes(example, features), output, AMGNConfig(max_answer_tokens=3)).answer == "Rome"
    assert decode(Nodes(example, features), output, AMGNConfig(max_answer_tokens=1)).answer == "Rome"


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
    assert (
        list(
            decode(Nodes(example, features), output, AMGNConfig(cited_paragraphs=paragraphs)).supporting_facts
        )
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


def test_the_selectors_pairs_share_the_vote_and_the_answers_paragraph_is_cited():
    example, features, output = prepared(CONTEXT)
    output.support[:4] = torch.tensor([1.0, -1, 2, 3])
    pairs = {frozenset({0, 1}): 0.9, frozenset({1, 2}): 0.01, frozenset({0, 2}): 0.09}

    def cited(answer_paragraph):
        peak = 9 * (torch.arange(len(output.start)) == features.token_paragraph.index(answer_paragraph) + 1)
        answered = output._replace(start=peak.float(), end=peak.float())
        prediction = decode(Nodes(example, features), answered, AMGNConfig(cited_paragraphs=2), pairs)
        return [evidence.paragraph for evidence in prediction.evidence]

    assert (cited(1), cited(2)) == ([0, 1], [0, 2])
