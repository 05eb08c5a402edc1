"""The packaged models. Their encoders come from the hub."""

import json
import warnings

import huggingface_hub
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
from amgn_train.recipe_loading import load_recipe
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
    assert sum(path.stat().st_size for model in PACKAGED.values() for path in model.rglob("*.*")) <= 38e6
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
    pinned = load_recipe(
        recipe, {f"{part}.revision": saved[part]["revision"] for part in ("reader", "judge")}
    )
    assert all(part.revision for part in pinned.encoders.values())
    assert saved == pinned.model_dump(include=set(ModelConfig.model_fields))
    assert json.loads((locate(name) / "run.json").read_text()) == pinned.identity()
    going_on = load_recipe(None, init=name).model_dump(exclude={"init", "selector_from"})
    assert going_on == pinned.model_dump(exclude={"init", "selector_from"})


def test_the_default_is_the_starter_and_another_name_is_refused():
    assert locate(None) == STARTER == locate("@starter")
    with pytest.raises(UserError, match="no packaged model '@quick': choose @starter or @fast"):
        locate("@quick")


def test_a_recipe_that_takes_their_selector_keeps_its_own_number_of_paragraphs():
    assert [load_recipe(name).selector.top_k for name in ("dfgn", "starter", "general")] == [3, 3, 4]


def test_it_is_the_default_and_answers_the_readmes_question(amgn_command, starter):
    question = "At which port does the river of Paris reach the sea?"
    found = json.loads(amgn_command("ask", question, samples.NOTES, "--json").stdout)
    assert found["answer"] == "Le Havre" and found["confidence"] > 0.9
    assert [evidence["title"] for evidence in found["evidence"]] == ["Paris (cities)", "Seine (Rivers)"]


def test_the_vltava_ends_at_melnik_at_least_as_the_closest_answer(amgn_command, starter):
    """The selector is sure of another pair here, and the third paragraph has the answer."""
    found = json.loads(amgn_command("ask", "Where does the Vltava end?", samples.NOTES, "--json").stdout)
    best = found if found["found"] else found["closest"]
    assert best["answer"] == "Mělník" and "Vltava (Rivers)" in {e["title"] for e in best["evidence"]}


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
def test_it_answers_from_documents_that_are_easy_to_misread(starter, paths, question, answer):
    with warnings.catch_warnings(record=True, action="always") as warned:
        prediction = starter.ask(question, [samples.INPUTS / "documents" / path for path in paths.split()])
    assert prediction.answer == answer
    assert any("b.rst" in str(warning.message) for warning in warned) == (paths == "mixed_folder")


@pytest.mark.parametrize(
    ("path", "question", "answer"),
    [
        ("tables/closures.md", "When is Miners Day?", "July 17"),
        ("tables/ports.md", "Who owns search?", "Bruno"),
        ("tables/pay.md", "What is a senior designer paid?", "$110k"),
        ("tables/pool.md", "What is the default for max_workers?", "100"),
        ("tables/two_row_header.csv", "What is the price of the Pump?", "40"),
        ("converted/merged.docx", "Who is the manager of the York branch?", "Ida Brandt"),
        ("converted/merged2.docx", "What is the weekend price of the Kayak?", "25 euros"),
        ("converted/strike.docx", "What is the entry fee for the regatta?", "55 euros"),
        ("converted/del.md", "What is the entry fee for the regatta?", "55 euros"),
        ("converted/hyph.pdf", "Within how many days is a new hull delivered?", "10-14 days"),
        ("converted/sup.pdf", "How many cycles is the Kestrel valve rated for?", "10^6"),
        ("converted/table_long.pdf", "What is the price of Part39?", "139"),
        ("documents/pumps.md", "Which pump was launched after the Falcon?", "Heron"),
        ("documents/nested_headings.md", "How long is the Heron warranty?", "two years"),
        ("documents/chunks.md", "What is the chunk size?", "64 MB"),
    ],
)
def test_it_tells_a_cell_an_item_or_a_section_from_its_neighbours(starter, path, question, answer):
    assert starter.ask(question, samples.INPUTS / path).answer == answer


def test_they_load_the_revisions_that_they_name_with_no_network(starter, monkeypatch):
    asked, cached = [], huggingface_hub.try_to_load_from_cache

    def note(name, file, revision):
        asked.append((name, revision))
        return cached(name, file, revision=revision)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", note)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("it asked the hub")
    )
    pipeline = Pipeline.from_pretrained()
    assert set(asked) == {(part.encoder, part.revision) for part in pipeline.config.encoders.values()}


def test_one_paragraph_is_cited_where_one_suffices(starter):
    said = starter.ask("When did the Eiffel Tower open?", samples.NOTES)
    assert said.answer == "1889" and len(said.cited_indices) == 1


@pytest.mark.parametrize("name", PACKAGED)
def test_each_says_yes_no_or_not_found_and_cites_only_what_decides(starter, name):
    pipeline = starter if name == "@starter" else Pipeline.from_pretrained(name)
    expected = {
        "Does holiday roll over from year to year?": ("yes", ["Holiday rolls over from year to year."]),
        "How many spaces does the bicycle shed have?": ("", []),
    }
    said = pipeline.ask_batch(expected, samples.INPUTS / "documents/yes_no.md")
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
def test_its_answers_are_whole_and_cited(starter, name):
    examples = list(read(samples.INPUTS / f"questions/{name}.json", parse_labelled))
    found = [(p.answer, set(p.supporting_facts)) for p in starter.predict(examples)]
    assert found == [(example.labels.answer, set(example.labels.facts)) for example in examples]
