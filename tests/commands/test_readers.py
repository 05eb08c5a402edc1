"""What every reader beside AMGN must do: train, save, load, predict, ask and explain."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import load_file, save_file

from amgn import Pipeline
from amgn.data.example import Selection
from amgn.data.records import parse_unlabelled
from amgn.errors import UserError
from amgn.explain.page import render
from amgn.readers import READERS
from amgn.text.words import whole_words
from amgn_train import stages
from amgn_train.recipe_loading import load_recipe
from tests import samples
from tests.pages import Page

pytestmark = pytest.mark.xdist_group("readers")
KINDS = [kind for kind in READERS if kind != "amgn"]


def options(*settings):
    return [part for setting in settings for part in ("--set", setting)]


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    """A user's own decompositions, which are also far fewer than the packaged ones."""
    path = tmp_path_factory.mktemp("labels") / "labels.json"
    path.write_text(json.dumps([{"question": "Is Rome old?", "type": "original"}]))
    return path


@pytest.fixture(scope="module", params=KINDS)
def model(request, train, labels, tmp_path_factory):
    kind, out = request.param, tmp_path_factory.mktemp(request.param)
    own = [f"reader.decompositions={labels}", "reader.route_floor=0"] if kind == "decomprc" else []
    train("--out", out, *options(f"reader.kind={kind}", "reader_training.epochs=40", *own))
    return out


@pytest.fixture(scope="module")
def pipeline(model):
    return Pipeline.from_pretrained(model)


def test_it_learns_its_training_questions(model, tmp_path):
    # DecompRC's other routes have had no labels here.
    config = shutil.copytree(model, tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('"route_floor": 0.0', '"route_floor": 1'))
    pipeline, examples = Pipeline.from_pretrained(config.parent), samples.examples()
    shown = pipeline.explain(examples, [Selection(example.gold()) for example in examples])
    assert sum(s.prediction.answer == e.labels.answer for s, e in zip(shown, examples, strict=True)) >= 7


def test_the_commands_work_and_agree_with_python(amgn_command, model, pipeline, tmp_path):
    amgn_command("predict", samples.DEV, "--out", tmp_path / "p.json", "--model", model)
    predictions = list(pipeline.predict(samples.examples(samples.DEV)))
    assert json.loads((tmp_path / "p.json").read_text())["answer"] == {p.id: p.answer for p in predictions}

    printed = amgn_command(
        "explain", samples.DEV, "--id", "dev-1", "--out", tmp_path / "a.html", "--model", model
    )
    page = Page((tmp_path / "a.html").read_text())
    assert page.texts("mark")[0] == predictions[0].answer and page.texts("table")
    assert len(page.texts("li")) == len(predictions[0].chain) > 0
    assert all(step.text in printed.stdout for step in predictions[0].chain)

    question = "Where does the river of Paris end?"
    found = json.loads(amgn_command("ask", question, samples.NOTES, "--json", "--model", model).stdout)
    assert found["answer"] == pipeline.ask(question, samples.NOTES).answer
    assert found["evidence"] and all(evidence["file"] for evidence in found["evidence"])


def test_an_answer_does_not_depend_on_its_batch(pipeline):
    examples = samples.examples()
    for together, example in zip(pipeline.predict(examples), examples, strict=True):
        (alone,) = pipeline.predict([example], batch_size=1)
        assert (together.answer, together.supporting_facts) == (alone.answer, alone.supporting_facts)
        assert together.confidence == pytest.approx(alone.confidence, abs=1e-3)


@settings(max_examples=20)
@given(context=samples.messy_context, question=samples.messy_text)
def test_any_text_gives_real_quotes_and_a_page(pipeline, context, question):
    (shown,) = pipeline.explain([parse_unlabelled("id", {"question": f"{question}?", "context": context})])
    prediction = shown.prediction
    assert prediction.answer and prediction.supporting_facts and 0 <= prediction.confidence <= 1
    assert sorted(Page(render(shown)).texts("bdi", "fact")) == sorted(e.text for e in prediction.evidence)
    spans = (step for step in prediction.chain if step.text not in ("yes", "no"))
    for quote in filter(None, (prediction.source, *prediction.evidence, *spans)):
        assert shown.example.paragraphs[quote.paragraph].layout()[0].startswith(quote.text, quote.start)


def test_an_answer_is_whole_and_cited_in_any_case(pipeline):
    for example in samples.examples(samples.DEV):
        cases = [replace(example, question=typed(example.question)) for typed in (str, str.upper, str.lower)]
        first, *others = pipeline.predict(cases, batch_size=1)
        assert {(p.answer, p.supporting_facts) for p in others} == {(first.answer, first.supporting_facts)}
        if source := first.source:
            text, span = (
                example.paragraphs[source.paragraph].layout()[0],
                (source.start, source.start + len(source.text)),
            )
            assert whole_words(text, *span) == span
            assert (source.paragraph, source.sentence) in {(e.paragraph, e.sentence) for e in first.evidence}


def test_damaged_weights_are_named(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    spoilt = {name: value * torch.nan for name, value in weights.items() if name.startswith("reader.")}
    save_file(weights | spoilt, copy / "model.safetensors")
    with pytest.raises(UserError, match="not finite; its weights are damaged"):
        list(Pipeline.from_pretrained(copy).predict(samples.examples(samples.DEV)))


@pytest.mark.parametrize("kind", KINDS)
def test_its_recipe_shares_the_starters_selector_and_encoder(kind):
    recipe, starter = load_recipe(kind), load_recipe("starter")
    assert (recipe.reader.kind, recipe.reader.encoder) == (kind, starter.reader.encoder)
    assert (recipe.source("selector") / "model.safetensors").is_file()
    with pytest.raises(UserError, match="also set selector_from=null"):
        load_recipe(kind, ["selector.max_length=64"])
    assert load_recipe(kind, ["selector.top_k=5", "selector_from=null"]).source("selector") is None
    with pytest.raises(UserError, match=r"reader\.update_order: no such setting"):
        load_recipe("starter", ["reader.update_order=ee", f"reader.kind={kind}"])


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_on_musique_and_cites_its_paragraph_numbers(real_data, train, tmp_path, kind):
    data = [
        "--train",
        real_data / "musique_train.jsonl",
        "--dev",
        real_data / "musique_dev.jsonl",
        "--limit",
        4,
    ]
    train(
        *data,
        "--out",
        tmp_path,
        *options(f"reader.kind={kind}", "selector.top_k=5", "reader_training.max_steps=3"),
    )
    rows = list(map(json.loads, (tmp_path / "dev_predictions.json").read_text().splitlines()))
    assert len(rows) == 4 and {type(index) for row in rows for index in row["predicted_support_idxs"]} == {
        int
    }


def test_a_folder_belongs_to_one_kind_of_reader(train, model):
    train("--out", model, fails="reader.kind is")
    train("--out", model, "--set", "reader.kind=hgn", fails="kind must be one of amgn, dfgn")


def test_a_finished_part_is_kept_unless_its_labels_change(train, labels, tmp_path, monkeypatch):
    own = shutil.copy(labels, tmp_path)
    command = options("reader.kind=decomprc", f"reader.decompositions={own}")
    train("--out", tmp_path / "whole", *command)

    def stop_at_the_scorer(stage, *rest, fit=stages.fit):
        if stage.name == "reader.scorer":
            raise UserError("stopped")
        return fit(stage, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(stages, "fit", stop_at_the_scorer)
        train("--out", tmp_path / "stopped", *command, fails="stopped")
    assert "reader.core: already finished" in train("--out", tmp_path / "stopped", *command).stderr
    whole, resumed = (load_file(tmp_path / run / "model.safetensors") for run in ("whole", "stopped"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)

    (tmp_path / labels.name).write_text('{"question": "Where?", "type": "original"}')
    train("--out", tmp_path / "stopped", *command, fails="holds a different run")
    train("--out", tmp_path / "one", "--limit", 1, *command, fails="too few questions to train reader.scorer")
    (tmp_path / labels.name).unlink()
    train("--out", tmp_path / "new", *command, fails="reader.decompositions: no such file")
    assert not (tmp_path / "new").exists() and Pipeline.from_pretrained(tmp_path / "whole")(
        "Where?", [("A", ["B."])]
    )
