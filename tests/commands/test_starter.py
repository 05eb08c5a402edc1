"""The packaged model. Its encoders come from the hub."""

import json
import warnings

import pytest
from transformers import AutoConfig

from amgn import Collection, Pipeline
from amgn.data.files import read
from amgn.data.records import parse_labelled
from amgn.saving import checkpoint
from amgn.saving.locate import STARTER
from amgn.saving.model_config import ModelConfig
from amgn_train.recipe import load_recipe
from tests import samples

pytestmark = pytest.mark.xdist_group("starter")


@pytest.fixture(scope="module")
def _encoders():
    config = checkpoint.load_config(STARTER)
    try:
        for part in (config.selector, config.reader):
            AutoConfig.from_pretrained(part.encoder)
    except OSError as error:
        pytest.skip(f"the hub does not give the starter's encoders here: {error}")


def test_it_is_small_and_is_what_its_recipe_describes():
    assert sum(path.stat().st_size for path in STARTER.rglob("*")) <= 20e6
    recipe = load_recipe("starter").model_dump(include=set(ModelConfig.model_fields))
    assert checkpoint.load_config(STARTER).model_dump() == recipe
    assert load_recipe("starter-wide").reader.cited_paragraphs is None


@pytest.mark.usefixtures("_encoders")
def test_it_is_the_default_and_answers_the_readmes_question(amgn_command):
    question = "At which port does the river of Paris reach the sea?"
    found = json.loads(amgn_command("ask", question, samples.NOTES, "--json").stdout)
    assert found["answer"] == "Le Havre" and found["confidence"] > 0.9
    assert [evidence["title"] for evidence in found["evidence"]] == ["Paris (cities)", "Seine (Rivers)"]
    # The selector is sure of another pair here, and the third paragraph has the answer.
    prediction = Pipeline.from_pretrained().ask("Where does the Vltava end?", samples.NOTES)
    assert prediction.answer == "Mělník" and "Vltava (Rivers)" in {e.title for e in prediction.evidence}


@pytest.mark.usefixtures("_encoders")
def test_format_2_gives_the_figures_that_it_gave_when_saved():
    pipeline, examples = Pipeline.from_pretrained(None, "cpu", "fp32"), samples.examples(samples.DEV)
    predictions = list(pipeline.predict(examples))
    assert [p.answer for p in predictions] == ["Palermo", "Le Havre", "no", "Great Red Spot", "Colosseum"]
    assert [p.confidence for p in predictions] == pytest.approx(
        [0.9426, 0.9894, 0.5146, 0.7972, 0.2367], abs=1e-3
    )
    pairs = pipeline.selector.score_pairs(pipeline.encode_pair, examples)
    assert [max(found.values()) for found in pairs] == pytest.approx(
        [1.0, 1.0, 0.5303, 1.0, 0.6644], abs=1e-3
    )


@pytest.fixture(scope="module")
def starter(_encoders):
    return Pipeline.from_pretrained()


@pytest.mark.parametrize(
    ("paths", "question", "answer"),
    [
        ("nested_headings.md", "How long is the Falcon warranty?", "five years"),
        ("heading_fact.md", "Which version added dark mode?", "Version 2.0"),
        ("sites", "When does the Leeds office close?", "5 pm"),
        ("deep_list.md", "Where does the Vltava end?", "Melnik"),
        ("inline_html.md", "Where does the Vltava end?", "Melnik"),
        ("table_br.md", "Which towns does Larkfield serve?", "Leeds York"),
        ("corpus.jsonl prices.csv", "Where is the firm that runs Larkfield based?", "Malmö"),
        ("ansi_folder", "Who runs the café?", "Norwick"),
        ("mixed_folder", "How long is the pump warranty?", "five years"),
    ],
)
def test_it_answers_from_documents_that_are_easy_to_misread(real_data, starter, paths, question, answer):
    with warnings.catch_warnings(record=True, action="always") as warned:
        prediction = starter.ask(question, [real_data / "faults/documents" / path for path in paths.split()])
    assert prediction.answer == answer
    assert any("b.rst" in str(warning.message) for warning in warned) == (paths == "mixed_folder")


def test_it_answers_from_a_second_hop_that_shares_no_word_with_the_question(starter):
    texts = {
        f"Museum {n}": f"Museum {n} is a museum of tools. Its founder gave it {n} rooms." for n in range(80)
    }
    texts |= {
        "Larkfield Museum": "The Larkfield Museum is a museum of clocks. Its founder was Ada Norwick.",
        "Ada Norwick": "Ada Norwick is a Swedish collector, and a native of Malmö.",
    }
    collection = Collection.from_texts(texts, titles=texts)
    prediction = starter.ask("Where was the founder of the Larkfield Museum born?", collection)
    assert (prediction.answer, prediction.source.id) == ("Malmö", "Ada Norwick")


@pytest.mark.parametrize("name", ["long_answers", "answer_past_window", "many_sentences", "upper_case"])
def test_its_answers_are_whole_and_cited(real_data, starter, name):
    examples = list(read(real_data / f"faults/questions/{name}.json", parse_labelled))
    found = [(p.answer, set(p.supporting_facts)) for p in starter.predict(examples)]
    assert found == [(example.labels.answer, set(example.labels.facts)) for example in examples]
