"""`amgn ask` and `amgn explain`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given

from amgn import Collection, Pipeline
from amgn.data.records import parse_unlabelled
from amgn.explain.page import render
from amgn_kernels.layers import modules as layers
from tests import samples
from tests.pages import Page

pytestmark = pytest.mark.xdist_group("model")
HOSTILE = '</title><script>alert(1)</script><img src=x onerror="y"> {{ 7*7 }} \x1b[2J'


@pytest.fixture(scope="module")
def pipeline(model):
    return Pipeline.from_pretrained(model)


def test_the_page_shows_the_prediction_and_the_real_weights(amgn_command, model, pipeline, tmp_path):
    # What so small a model answers differs between processors, so any span that has a linked chain will do.
    explanations = (pipeline.explain([example])[0] for example in samples.examples())
    shown = next(
        e for e in explanations if e.prediction.source and any(step.relation for step in e.prediction.chain)
    )
    prediction, out = shown.prediction, tmp_path / "a.html"
    amgn_command("explain", samples.TRAIN, "--id", prediction.id, "--out", out, "--model", model)
    page = Page(out.read_text())
    assert page.texts("h1") == [shown.example.question]
    assert page.texts("bdi", "fact") == [evidence.text for evidence in prediction.evidence]
    assert page.texts("mark")[0] == prediction.answer
    # The page sets a title above its text, without the colon that the model reads between them.
    # Each sentence is marked apart, so the space between two is in no mark.
    source = prediction.source
    gaps = {end for _, end in shown.example.paragraphs[source.paragraph].layout()[1].values()}
    marked = "".join(c for at, c in enumerate(source.text, source.start) if at not in gaps)
    assert "".join(page.texts("mark")[2:]).replace(":", "") == marked.replace(":", "")
    assert "".join(page.texts("span", "mention")[1:]) == "".join(e["text"] for e in shown.nodes.entities)
    assert (prediction.chain[-1].kind, prediction.chain[-1].text) == ("answer", prediction.answer)
    links = [f"{s.weight:.2f}" for s in prediction.chain if s.relation]
    assert [tip[-4:] for tip in page.texts("path", "arrow")] == links != []
    walked = [a["title"] for _, a, _ in page.elements if a.get("class") == "walked"]
    samples.assert_cells_are_the_chains(walked, prediction.chain)
    assert len(page.texts("table")) == 8
    (folded,) = (element for element in page.elements if element[0] == "details")
    assert "open" not in folded[1] and all(table in "".join(folded[2]) for table in page.texts("table"))


@pytest.mark.parametrize(("confidence", "marked"), [(0.49, True), (0.5, False)])
def test_the_page_marks_low_confidence(pipeline, confidence, marked):
    (shown,) = pipeline.explain(samples.examples()[:1])
    shown = replace(shown, prediction=replace(shown.prediction, confidence=confidence))
    assert ("Low confidence." in Page(render(shown)).texts("b")) == marked


def test_users_text_stays_text(amgn_command, model, tmp_path):
    document = tmp_path / "<i>\x1b[2J\n.txt"
    document.write_text(f"Rome {HOSTILE} Paris.")
    printed = amgn_command("ask", HOSTILE, document, "--model", model, "--html", tmp_path / "a.html").stdout
    assert "\x1b" not in printed and "<i>\\x1b[2J\\n.txt:1" in printed
    page = Page((tmp_path / "a.html").read_text())
    assert page.texts("h1") == [HOSTILE] and not {"script", "img", "i", "link"} & {
        e[0] for e in page.elements
    }
    assert not {"src", "href", "onerror"} & {
        name for _, attributes, _ in page.elements for name in attributes
    }


@given(context=samples.messy_context)
def test_any_paragraphs_give_a_page_that_holds_them(pipeline, context):
    (shown,) = pipeline.explain([parse_unlabelled("id", {"question": "Rome?", "context": context})])
    prediction = shown.prediction
    assert Page(render(shown)).texts("bdi", "fact") == [e.text for e in prediction.evidence]
    assert 0 <= prediction.confidence <= 1
    for quote in filter(None, (prediction.source, *prediction.evidence, *prediction.chain)):
        assert shown.example.paragraphs[quote.paragraph].layout()[0].startswith(quote.text, quote.start)


def test_ask_cites_files_and_agrees_with_python(amgn_command, model, pipeline):
    questions = ["Where does the river of Paris end?", "When did the tower open?"]
    found = json.loads(amgn_command("ask", questions[0], samples.NOTES, "--json", "--model", model).stdout)
    batch = pipeline.ask_batch(questions, Collection.read(samples.NOTES))
    assert [p.answer for p in batch] == [found["answer"], pipeline.ask(questions[1], [samples.NOTES]).answer]
    assert found["confidence"] == pytest.approx(batch[0].confidence, abs=1e-3) and found["chain"]
    for evidence in found["evidence"]:
        lines = Path(evidence["file"]).read_text().splitlines()
        assert evidence["text"] in " ".join(lines[evidence["line"] - 1 :][:2])


def test_mistakes_are_named_and_cost_no_file(amgn_command, model, tmp_path):
    notes, options = shutil.copy(Path(samples.NOTES, "cities.md"), tmp_path), ["--model", model]
    amgn_command("ask", "Where?", notes, "--html", notes, *options, fails="not a page that amgn wrote")
    amgn_command("explain", samples.DEV, "--id", "dev-1", "--out", notes, *options, fails="not a page")
    amgn_command(
        "explain", samples.DEV, "--id", "x", "--out", tmp_path / "a", *options, fails="no question with"
    )
    amgn_command("ask", " ", notes, *options, fails="not blank")
    amgn_command("ask", "Where?", tmp_path / "absent", *options, fails="no such file or folder")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [
        Path(samples.NOTES, "cities.md").read_bytes()
    ]
    for _ in range(2):
        amgn_command("ask", "Where?", notes, "--html", tmp_path / "a.html", *options)


def test_a_model_with_no_graph_has_a_page_and_no_chain(train, amgn_command, tmp_path):
    train("--out", tmp_path / "model", "--set", "reader.hops=0")
    options = ["--model", tmp_path / "model", "--html", tmp_path / "a.html"]
    assert "Chain" not in amgn_command("ask", "Where?", samples.NOTES, *options).stdout
    page = Page((tmp_path / "a.html").read_text())
    assert not page.texts("table") and not page.texts("svg")


def test_the_page_holds_only_what_was_read(amgn_command, model, tmp_path):
    notes = shutil.copytree(samples.NOTES, tmp_path / "notes")
    (notes / "private.txt").write_text("".join(f"Secret{n}x is here.\n\n" for n in range(30)))
    (notes / "scan.pdf").touch()
    options = ["--model", model, "--html", tmp_path / "a.html"]
    assert "scan.pdf" in amgn_command("ask", "Where does the Seine end?", notes, *options).stderr
    page = (tmp_path / "a.html").read_text()
    read = Pipeline.from_pretrained(model).ask("Where does the Seine end?", Collection.read(notes, print))
    assert sum(f"Secret{n}x" in page for n in range(30)) == read.paragraphs.count("private")
    assert len(Page(page).texts("section")) == len(read.paragraphs) and str(tmp_path) not in page


def test_the_page_leaves_out_the_sentences_that_were_cut(pipeline):
    sentences = [*(f"Room{n}x is shut." for n in range(90)), "The river is the Tiber."]
    (shown,) = pipeline.explain(
        [parse_unlabelled("id", {"question": "WHICH RIVER?", "context": [["Rome", sentences]]})]
    )
    page = Page(render(shown))
    held = page.texts("bdi", "fact") + page.texts("bdi", "plain")
    assert sorted(held) == sorted(sentences[s] for _, s in shown.sentences) and sentences[-1] in held
    assert "Room80x" not in render(shown) and page.texts("span", "unread") == ["[…]"]
    assert page.texts("h1") == ["WHICH RIVER?"]


@pytest.mark.parametrize("kind", ["amgn", "dfgn"])
def test_predicting_and_scoring_compute_no_attention_weights(
    train, amgn_command, tmp_path, monkeypatch, kind
):
    calls, real = [], layers.attention_weights
    monkeypatch.setattr(layers, "attention_weights", lambda *a, **k: calls.append(1) or real(*a, **k))
    train("--out", tmp_path / "model", "--dev", samples.DEV, "--set", f"reader.kind={kind}")
    amgn_command("predict", samples.DEV, "--out", tmp_path / "p.json", "--model", tmp_path / "model")
    assert not calls
    assert Pipeline.from_pretrained(tmp_path / "model").ask("Where is Paris?", samples.NOTES).chain and calls
