from dataclasses import replace

import pytest
import torch
from hypothesis import given
from torch.nn import functional as F

from amgn.data.example import Selection
from amgn.data.records import parse_labelled
from amgn.features.question import paragraph_named
from amgn.features.tokens import PairEncoder
from amgn.readers.cogqa.config import CogQAConfig
from amgn.readers.cogqa.data import graph_row
from amgn.readers.cogqa.inference import CogQAAnswerer
from amgn.readers.cogqa.systems import FORMS, Extraction, GraphBatch, SystemTwo
from amgn.retrieval import Collection
from amgn.text.names import find_title
from tests import samples

CONTEXT = [
    ["Paris (city)", ["It is old.", " It lies on the Seine."]],
    ["Louvre", ["It is a museum.", " It stands in Paris."]],
    ["Seine", ["It ends at Le Havre."]],
    ["Rome", ["It is far from Paris."]],
]


def example(question="Where does the Louvre's river end?", answer="Le Havre", facts=((0, 1), (1, 1), (2, 0))):
    facts = [[CONTEXT[paragraph][0], sentence] for paragraph, sentence in facts]
    return parse_labelled(
        "id", {"question": question, "answer": answer, "context": CONTEXT, "supporting_facts": facts}
    )


def encoder():
    return PairEncoder(samples.tokenizer().backend_tokenizer, 256)


@pytest.mark.parametrize(
    ("title", "text", "found"),
    [
        ("Paris (city)", "It is in Paris.", "Paris"),
        ("Waco, Texas", "She left Waco early.", "Waco"),
        ("Michael Behe", "With Michael J. Behe, a chemist", "Michael J. Behe"),
        ("Newell Brands", "Which has more brands, Newell Brands or Ecolab?", "Newell Brands"),
        ("The Who", "a song by The Who", "Who"),
        ("John Elway", "John Smith met him", None),
        ("", "Anything", None),
    ],
)
def test_titles_are_found_loosely(title, text, found):
    span = find_title(title, text)
    assert (span and text[slice(*span)]) == found


@given(title=samples.messy_text, text=samples.messy_text)
def test_a_title_that_is_found_starts_and_ends_with_a_word(title, text):
    span = find_title(title, text)
    assert span is None or (text[span[0]].isalnum() and text[span[1] - 1].isalnum())
    assert paragraph_named(f"{text} Oslo Fjord", example(), [1]) is None


def test_the_gold_graph_has_hops_from_titles_and_clues_from_the_hops():
    row, decode = graph_row(encoder(), example(), [3, 2, 0, 1]), samples.tokenizer().decode
    read = [part.tolist() for part in torch.tensor(row.input_ids).split(row.lengths)]
    expected = [
        "[SEP] Louvre:",
        "It stands in Paris.[SEP] Paris",
        "It lies on the Seine.[SEP] Seine",
        "?[SEP] Rome",
    ]
    assert all(text in decode(ids) for text, ids in zip(expected, read, strict=True))
    hops = torch.tensor(row.hops).view(-1, 3).tolist()
    assert [(slot, decode(read[slot][a : b + 1])) for slot, a, b in hops] == [(0, " Paris"), (1, " Seine")]
    assert torch.tensor(row.links).view(4, 4).nonzero().tolist() == [[0, 1], [1, 2]]
    first, last = row.answers[4:6]
    assert decode(read[2][first : last + 1]) == " Le Havre" and row.answers[:4] + row.answers[6:] == [0] * 6


@pytest.mark.parametrize(
    ("question", "answer", "form", "outcome"),
    [
        ("Which is older, Rome or Paris?", "Paris", "choice", 1),
        ("Which is older, Rome or Paris?", "Rome", "choice", 0),
        ("Are Rome and Paris old?", "yes", "yes or no", 1),
        ("What is far from Rome and Paris?", "Paris", "span", 0),
    ],
)
def test_a_questions_form(question, answer, form, outcome):
    row = graph_row(encoder(), example(question, answer, [(0, 0), (3, 0)]), [0, 3])
    assert (FORMS[row.form], row.outcome) == (form, outcome)


def test_system_two_takes_two_steps_on_column_normalised_edges():
    torch.manual_seed(0)
    system, nodes = SystemTwo(3), torch.randn(3, 3)
    found = system.propagate(nodes[None], torch.tensor([[[0, 1, 1], [0, 0, 1], [0, 0, 0]]]))[0]
    for _ in range(2):
        a, b, _ = F.gelu(system.send(nodes))
        nodes = F.gelu(system.keep(nodes) + torch.stack([0 * a, a, (a + b) / 2]))
    torch.testing.assert_close(found, nodes)


def test_a_comparison_does_not_depend_on_the_pairs_order():
    torch.manual_seed(0)
    nodes = *torch.randn(2, 1, 2, 3), torch.randn(1, 2), torch.ones(1, 2).bool(), torch.zeros(1, 2, 2).long()
    system = SystemTwo(3)
    one, other = (system(GraphBatch(*nodes, torch.tensor([pair]))) for pair in ([0, 1], [1, 0]))
    assert one.first != 0
    torch.testing.assert_close((one.first, one.yes), (-other.first, other.yes))


def pointing_at(hops, answers, prompts):
    """A System 1 that gives these words these logits, and "no span" zero."""
    tokenizer = samples.tokenizer()

    def logits(batch, words):
        scores = torch.full((2, *batch.allowed.shape), -9.0)
        scores[..., 0] = 0
        for word, score in words.items():
            wanted = tokenizer.encode(f" {word}", add_special_tokens=False)
            for b, ids in enumerate(batch.tokens.input_ids.tolist()):
                for at in (i for i in range(len(ids)) if ids[i : i + len(wanted)] == wanted):
                    scores[0, b, at] = scores[1, b, at + len(wanted) - 1] = score
        return batch.span_logits(scores.permute(1, 2, 0))

    def read(batch):
        prompts.extend(tokenizer.decode(ids[ids >= 0]).split("[SEP]")[0] for ids in batch.tokens.input_ids)
        words = torch.zeros(*batch.allowed.shape, 3)
        return Extraction(*logits(batch, hops), *logits(batch, answers), words[:, 0], words)

    return read


def answer(hops, answers, selected, asked=None, **settings):
    system, prompts = SystemTwo(3), []
    with torch.no_grad():
        system.form[-1].bias[FORMS.index("span")] = 9
    answerer = CogQAAnswerer(pointing_at(hops, answers, prompts), system, encoder(), CogQAConfig(**settings))
    return answerer([asked or example()], [Selection(selected)], 8)[0].prediction, prompts


def test_the_graph_grows_along_hops_to_a_paragraph_that_was_not_selected():
    prediction, prompts = answer({"Paris": 3, "Seine": 3}, {"Le Havre": 4, "museum": 1}, [0, 1])
    assert prediction.paragraphs == ("Louvre", "Paris (city)", "Seine")
    assert [prompt.split("?")[1] for prompt in prompts] == [
        "",
        " It stands in Paris.",
        " It lies on the Seine.",
    ]
    assert [(step.kind, step.text) for step in prediction.chain] == [
        ("entity", "Paris"),
        ("entity", "Seine"),
        ("answer", "Le Havre"),
    ]
    assert prediction.supporting_facts == (("Louvre", 1), ("Paris (city)", 1), ("Seine", 0))


def test_the_graph_grows_over_a_corpus_to_paragraphs_that_were_not_retrieved():
    titles, texts = zip(*CONTEXT, ["Seine Valley", ["It is green."]], strict=True)
    asked = Collection.from_texts(texts, titles=titles).example(example().question)
    asked = replace(
        asked, paragraphs=tuple(p for p in asked.paragraphs if p.title in ("Louvre", "Seine Valley"))
    )
    hops, answers = {"Paris": 3, "Seine": 3}, {"Le Havre": 4, "museum": 1}
    prediction, _ = answer(hops, answers, [0], asked)
    assert (prediction.answer, prediction.source.id) == ("Le Havre", "2")
    assert prediction.supporting_facts == (("Louvre", 1), ("Paris (city)", 1), ("Seine", 0))
    assert answer(hops, answers, [0], asked, extra_paragraphs=1)[0].paragraphs == ("Louvre", "Paris (city)")
    assert answer(hops, answers, [0], replace(asked, look_up=None))[0].paragraphs == ("Louvre",)


def test_a_hop_must_beat_no_span_and_fit_the_limit():
    hops, answers = {"Paris": 3, "Seine": 3}, {"Le Havre": 4, "museum": 1}
    limited, _ = answer(hops, answers, [0, 1], extra_paragraphs=0)
    weak, prompts = answer({"Paris": -1, "Seine": -1}, answers, [0, 1])
    assert limited.paragraphs == weak.paragraphs == ("Louvre", "Paris (city)")
    assert limited.answer == weak.answer == "museum" and prompts[1].endswith("end?")
