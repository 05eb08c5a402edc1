"""The packaged models. Their encoders come from the hub."""

import io
import json
import subprocess
import tarfile
import warnings

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from amgn import Collection, Pipeline
from amgn.config import Calibration
from amgn.data.files import read
from amgn.data.records import parse_labelled
from amgn.errors import UserError
from amgn.saving import checkpoint
from amgn.saving.locate import PACKAGED, STARTER, locate
from amgn.saving.model_config import ModelConfig
from amgn_train.recipe import load_recipe
from tests import samples

pytestmark = pytest.mark.xdist_group("starter")


@pytest.fixture(scope="module")
def _encoders():
    names = {
        p.encoder for model in PACKAGED.values() for p in checkpoint.load_config(model).encoders.values()
    }
    try:
        for name in names:
            AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the hub does not give the packaged models' encoders here: {error}")


def test_they_are_small_and_share_a_selector_and_a_judge():
    assert sum(path.stat().st_size for model in PACKAGED.values() for path in model.rglob("*.*")) <= 50e6
    shared = (
        {k: v for k, v in load_file(model / checkpoint.WEIGHTS).items() if not k.startswith("reader.")}
        for model in PACKAGED.values()
    )
    torch.testing.assert_close(*shared, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "recipe"), [("@starter", "general"), ("@fast", "fast")])
def test_each_is_what_its_recipe_describes_and_is_calibrated(name, recipe):
    saved = checkpoint.load_config(locate(name)).model_dump()
    assert all(saved["reader"]["calibration"].values())
    saved["reader"]["calibration"] = Calibration().model_dump()
    assert saved == load_recipe(recipe).model_dump(include=set(ModelConfig.model_fields))
    going_on = load_recipe(None, init=name).model_dump(exclude={"init", "selector_from"})
    assert going_on == load_recipe(recipe).model_dump(exclude={"init", "selector_from"})


def test_the_default_is_the_starter_and_another_name_is_refused():
    assert locate(None) == STARTER == locate("@starter")
    with pytest.raises(UserError, match="no packaged model '@quick': choose @starter or @fast"):
        locate("@quick")


def test_a_recipe_that_takes_their_selector_keeps_its_own_number_of_paragraphs():
    assert [load_recipe(name).selector.top_k for name in ("dfgn", "starter", "general")] == [3, 3, 4]


def test_it_is_the_default_and_answers_the_readmes_question(amgn_command, starter):
    question = "At which port does the river of Paris reach the sea?"
    found = json.loads(amgn_command("ask", question, samples.NOTES, "--json").stdout)
    assert found["answer"] == "Le Havre" and found["confidence"] > 0.5
    assert [evidence["title"] for evidence in found["evidence"]] == ["Paris (cities)", "Seine (Rivers)"]
    # The selector is sure of another pair here, and the third paragraph has the answer.
    asked = Collection.read(samples.NOTES).example("Where does the Vltava end?")
    (prediction,) = starter.predict([asked], abstain=False)
    assert prediction.answer == "Mělník" and "Vltava (Rivers)" in {e.title for e in prediction.evidence}


@pytest.mark.usefixtures("_encoders")
def test_the_starter_of_version_0_3_gives_the_figures_that_it_gave_then(tmp_path):
    """It is in format 2, and is the only released model that has adapters."""
    archived = subprocess.run(
        ["git", "archive", "2088c6d:amgn/starter"], cwd=STARTER.parents[1], capture_output=True
    )
    if archived.returncode:
        pytest.skip("needs a clone with its history")
    with tarfile.open(fileobj=io.BytesIO(archived.stdout)) as archive:
        archive.extractall(tmp_path, filter="data")
    pipeline, examples = Pipeline.from_pretrained(tmp_path, "cpu", "fp32"), samples.examples(samples.DEV)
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


def test_one_paragraph_is_cited_where_one_suffices(starter):
    said = starter.ask("When did the Eiffel Tower open?", samples.NOTES)
    assert said.answer == "1889" and len(said.cited_indices) == 1


@pytest.mark.parametrize("name", PACKAGED)
def test_each_says_yes_no_or_not_found_and_cites_only_what_decides(real_data, starter, name):
    pipeline = starter if name == "@starter" else Pipeline.from_pretrained(name)
    expected = {
        "Does holiday roll over from year to year?": ("yes", ["Holiday rolls over from year to year."]),
        "How many spaces does the bicycle shed have?": ("", []),
    }
    said = pipeline.ask_batch(expected, real_data / "faults/documents/yes_no.md")
    assert [(p.answer, [e.text for e in p.evidence]) for p in said] == list(expected.values())
    assert [p.found for p in said] == [True, False]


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
