"""A question with no supporting facts trains the answer alone."""

from dataclasses import replace

import pytest
import torch

from amgn.data.example import Example, Labels, Paragraph
from amgn.features.labels import answer_paragraphs, training_paragraphs
from amgn.features.tokens import PairEncoder
from amgn.readers import READERS, reader_type
from amgn.selectors import SELECTORS
from amgn_train.recipe_loading import load_recipe
from tests import samples

# The layers that only supporting facts train.
FACT_LAYERS = {"qfe": "extractor.", "cogqa": "one.hop."}


def without_facts(example):
    return replace(example, labels=replace(example.labels, facts=()))


def example_of(answer, facts=()):
    texts = ["Romeo left.", "Oslo is cold.", "Rome is old.", "All roads lead to Rome."]
    paragraphs = tuple(Paragraph(f"#{n}", (text,)) for n, text in enumerate(texts))
    return Example("id", "Where?", paragraphs, Labels(answer, facts))


def losses(kind, example, *settings):
    reader = samples.reader(load_recipe("tiny", [f"reader.kind={kind}", *settings])).eval()
    part = reader_type(kind).parts[0]
    spec, model = reader.dataset_spec(part, samples.tokenizer().backend_tokenizer), reader.get_submodule(part)
    batch = spec.collate(spec.rows(example, 2, example.readable()[:3]), samples.CPU)
    return model.loss(model(batch), batch), model


@pytest.mark.parametrize(
    ("answer", "expected"), [("Rome", [2, 3]), ("Osl", [1]), ("Paris", []), ("yes", [0, 1, 2, 3])]
)
def test_the_answer_is_taken_from_the_paragraphs_that_hold_it(answer, expected):
    assert answer_paragraphs(example_of(answer)) == expected


def test_the_reader_always_gets_a_paragraph_with_the_answer():
    assert training_paragraphs(example_of("Rome"), [1, 0], 2) == [2, 1]
    assert training_paragraphs(example_of("Rome"), [1, 3], 2) == [3, 1]
    assert training_paragraphs(example_of("Paris"), [1, 3], 2) == [1, 3]
    assert training_paragraphs(example_of("Rome", (("#0", 0), ("#3", 0))), [1, 3, 2], 3) == [0, 3, 1]


@pytest.mark.parametrize("kind", SELECTORS)
def test_a_selector_has_nothing_to_learn(kind):
    example, encode = example_of("Rome"), PairEncoder(samples.tokenizer().backend_tokenizer, 64)
    assert SELECTORS[kind].rows(encode, example, example.gold() + example.distractors()) == []


@pytest.mark.parametrize("kind", ["amgn", "dfgn", "qfe"])
def test_the_loss_is_that_of_the_answer_alone(kind):
    example = samples.examples()[0]
    example = replace(example, paragraphs=tuple(example.paragraphs[i] for i in example.gold()))
    alone, _ = losses(kind, without_facts(example))
    torch.testing.assert_close(alone, losses(kind, example, "reader.support_weight=0")[0])
    assert alone < losses(kind, example)[0]


@pytest.mark.parametrize("kind", READERS)
def test_every_parameter_has_a_gradient_and_none_comes_from_facts(kind):
    loss, model = losses(kind, example_of("Rome"))
    loss.sum().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert any(gradient.any() for name, gradient in gradients.items() if "encoder." in name)
    if kind in FACT_LAYERS:
        untrained = [gradient for name, gradient in gradients.items() if name.startswith(FACT_LAYERS[kind])]
        assert untrained and not any(gradient.any() for gradient in untrained)
