"""`amgn index`, and `ask` and `predict` over what it writes."""

import json
import re

import pytest
from typer.testing import CliRunner

from amgn import Collection, Pipeline, cli
from amgn.commands import predict
from bench.quality import scores
from tests import samples
from tests.pages import Page
from tests.retrieval.pdf import pdf

pytestmark = pytest.mark.xdist_group("model")

CORPUS = {title: sentences for record in samples.records() for title, sentences in record["context"]}


@pytest.fixture
def index(amgn_command, tmp_path):
    records = [
        {"title": f"{title} &amp;", "sentences": ["", *sentences]} for title, sentences in CORPUS.items()
    ]
    records += ({"title": f"Hall {n}", "sentences": ["", "It is shut."]} for n in range(60))
    (tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, records)))
    printed = amgn_command("index", tmp_path / "corpus.jsonl", "--out", tmp_path / "index").stdout
    assert f"holds {len(records)} passages" in printed
    return tmp_path / "index"


def test_predict_needs_no_context_and_cites_the_corpus_as_it_is_spelt(amgn_command, model, index, tmp_path):
    records = [{key: record[key] for key in ("_id", "question")} for record in samples.records()[:4]]
    (tmp_path / "in.json").write_text(json.dumps(records))
    command = ["predict", tmp_path / "in.json", "--out", tmp_path / "out.json", "--model", model]
    amgn_command(*command, fails="amgn predict --corpus")
    amgn_command(*command, "--corpus", tmp_path, fails="is not an index")
    amgn_command(*command, "--corpus", index)
    found = json.loads((tmp_path / "out.json").read_text())
    expected = Pipeline.from_pretrained(model).ask_batch([record["question"] for record in records], index)
    assert list(found) == ["answer", "sp"] and list(found["answer"].values()) == [p.answer for p in expected]
    for facts, prediction in zip(found["sp"].values(), expected, strict=True):
        texts = [["", *CORPUS.get(title.removesuffix(" &amp;"), ["It is shut."])][at] for title, at in facts]
        assert [text.strip() for text in texts] == [evidence.text for evidence in prediction.evidence]


def test_the_quality_report_scores_a_corpus_beside_the_distractor_setting(model, tmp_path, capsys):
    first = samples.records()[0]
    gold = {title: CORPUS[title] for title, _ in first["supporting_facts"]}
    Collection.from_texts(gold, titles=gold).save(tmp_path)
    scores.main([samples.TRAIN, str(model), "--limit", "2", "--corpus", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "3 hops over 2 passages: 1 questions" in printed and "best 50 for 100.0%" in printed
    assert len(re.findall(r"gold among the candidates +100\.0", printed)) == 2


def test_a_stopped_run_resumes_only_over_the_same_passages(amgn_command, model, index, tmp_path, monkeypatch):
    command = ["predict", samples.DEV, "--limit", 1, "--out", tmp_path / "out.json", "--model", model]

    def resumes():
        return "resuming" in amgn_command(*command, "--corpus", index, fails="the disk is full").stderr

    def full(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(predict, "write_text", full)
    assert not resumes() and resumes()
    amgn_command("index", samples.NOTES, "--out", index, "--prune")
    assert not resumes()


def test_ask_answers_each_line_with_one_loading_and_names_a_bad_one(amgn_command, model, index, monkeypatch):
    questions, loads, real = ["Where is Paris?", "Where is Malmö?"], [], Pipeline.from_pretrained
    monkeypatch.setattr(Pipeline, "from_pretrained", lambda *a, **k: loads.append(1) or real(*a, **k))
    lines = f"\ufeff{questions[0]}\r\n\n{'x' * 30_000}\n".encode() + b"\xff?\n" + questions[1].encode()
    result = CliRunner().invoke(
        cli.app, ["ask", "-", str(index), "--json", "--model", str(model)], input=lines
    )
    assert (result.exit_code, len(loads)) == (1, 1)
    assert 'line 3: "question" is over the limit' in result.stderr and "line 4: " in result.stderr
    alone = (
        amgn_command("ask", question, index, "--json", "--model", model).stdout for question in questions
    )
    assert list(map(json.loads, result.stdout.splitlines())) == list(map(json.loads, alone))
    amgn_command("ask", "-", index, "--html", index.parent / "a.html", fails="one question")


def test_ask_gives_a_pdfs_page_and_says_when_the_index_is_stale(amgn_command, model, tmp_path):
    (tmp_path / "guide.pdf").write_bytes(pdf([], [(11, "The Louvre is in Paris.")]))
    amgn_command("index", tmp_path / "guide.pdf", "--out", tmp_path / "index")
    (tmp_path / "guide.pdf").unlink()
    result = amgn_command(
        "ask", "Where?", tmp_path / "index", "--model", model, "--html", tmp_path / "a.html"
    )
    assert "guide.pdf, page 2]" in result.stdout and "guide.pdf (gone)" in result.stderr
    assert "guide.pdf, page 2" in "".join(Page((tmp_path / "a.html").read_text()).texts("section"))
