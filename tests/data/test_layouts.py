"""Other projects' layouts, and tables as pandas, `datasets` and spreadsheets save them."""

import bz2
import gzip
import json
import lzma

import numpy as np
import pandas
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn.data import metrics
from amgn.data.files import read
from amgn.data.gold import read_labels
from amgn.data.records import parse_labelled, parse_labels, parse_unlabelled
from amgn.data.submission import Submission, is_submission
from amgn.errors import UserError
from tests import samples

ASKED = "Which lake feeds the mill that Oda Brandt built?"
TEXTS = {
    "Oda Brandt": ("Oda Brandt was an engineer.", "She built Harn Mill."),
    "Harn Mill": ("Harn Mill is fed by Lake Vesk.",),
    "Korr": ("Korr is a hill.",),
}


def marked(key="paragraph_text", **more):
    return [
        {"title": title, key: " ".join(sentences), "is_supporting": title != "Korr", **more}
        for title, sentences in TEXTS.items()
    ]


PASSAGES = "".join(
    f"Passage {n}:{' ' * (n - 1)}\n{t}\n{' '.join(s)}\n\n" for n, (t, s) in enumerate(TEXTS.items(), 1)
)
STEPS = [{"support_paragraph": marked()[n] | {"idx": n}} for n in (0, 1, 1, 2)]
LAYOUTS = {
    "IRCoT": {
        "question_id": "q",
        "question_text": ASKED,
        "answers_objects": [{"number": "", "date": {"day": "", "year": ""}, "spans": ["Lake Vesk"]}],
        "contexts": marked(),
    },
    "HippoRAG": {"id": "q", "question": ASKED, "answer": ["Lake Vesk"], "paragraphs": marked("text")},
    "HippoRAG's NQ": {"id": "q", "question": ASKED, "reference": ["Lake Vesk"], "contexts": marked("text")},
    "FlashRAG's MuSiQue": {
        "id": "q",
        "question": ASKED,
        "golden_answers": ["Lake Vesk"],
        "metadata": {"answerable": True, "question_decomposition": STEPS},
    },
    "LongBench": {"_id": "q", "input": ASKED, "context": PASSAGES, "answers": ["Lake Vesk"]},
}
SQUAD = {
    "version": "v2.0",
    "data": [
        {
            "title": "Harn%27s_Mill",
            "paragraphs": [
                {
                    "context": "[1] The mill is old. Lake Vesk feeds it.",
                    "qas": [
                        {"id": "a", "question": "What feeds it?", "answers": [{"text": "Lake Vesk"}] * 2},
                        {"id": "b", "question": "Who sold it?", "answers": [], "is_impossible": True},
                    ],
                }
            ],
        }
    ],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


def through_arrow(records):
    """Lists become NumPy arrays, as in `Dataset.to_pandas`."""
    return pyarrow.Table.from_pylist(records).to_pandas()


def with_json_cells(records):
    return pandas.DataFrame(records).map(lambda v: json.dumps(v) if isinstance(v, list | dict) else v)


SAVERS = {
    "lines": lambda records, path: path.write_text("".join(json.dumps(r) + "\n" for r in records)),
    "lists": lambda records, path: path.write_text(json.dumps(pandas.DataFrame(records).to_dict("list"))),
    "csv": lambda records, path: pandas.DataFrame(records).to_csv(path),
    "json cells": lambda records, path: with_json_cells(records).to_csv(path, index=False, sep="\t"),
    "json columns": lambda records, path: with_json_cells(records).to_parquet(path),
    **{
        orient: lambda records, path, orient=orient: pandas.DataFrame(records).to_json(path, orient=orient)
        for orient in ("columns", "index", "split", "table")
    },
}


@pytest.mark.parametrize("saver", [*SAVERS, "arrays"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_saved_in_each_way(path, layout, saver):
    SAVERS.get(saver, lambda records, path: through_arrow(records).to_csv(path))([LAYOUTS[layout]], path)
    (example,) = read(path, parse_labelled)
    assert (example.id, example.question, example.labels.answer) == ("q", ASKED, "Lake Vesk")
    assert {p.title: p.sentences for p in example.paragraphs} == TEXTS
    assert example.gold() == ([] if layout == "LongBench" else [0, 1])


@settings(max_examples=50)
@given(
    layout=st.sampled_from(list(LAYOUTS)),
    saver=st.sampled_from(list(SAVERS)),
    words=st.lists(st.text("aB3é東\"'\\,;|[]{}<>&.!? \t\n", max_size=12), max_size=12),
)
def test_every_word_of_a_paragraph_is_read_and_no_other_is(path, layout, saver, words):
    text = " ".join(["Korr", *words, "ends."])
    record = json.loads(json.dumps(LAYOUTS[layout]).replace("Korr is a hill.", json.dumps(text)[1:-1]))
    SAVERS[saver]([record], path)
    (example,) = read(path, parse_labelled)
    assert " ".join(example.paragraphs[-1].sentences).split() == text.split()


@pytest.mark.parametrize("saver", SAVERS)
def test_hotpotqa_saved_in_each_way(path, saver):
    records = samples.records()
    records[0]["context"][0][1][0] = "He said \"it's\" \\ 東京\n\xa0\U0001f642 ['x']"
    SAVERS[saver](records, path)
    assert list(read(path, parse_labelled)) == [parse_labelled(r["_id"], r) for r in records]


def test_numpys_arrays_in_csv_cells_keep_their_items_apart(path):
    through_arrow([samples.columnar(r) | {"answer_aliases": ["a", "b"]} for r in samples.records()]).to_csv(
        path
    )
    assert "['a' 'b']" in path.read_text() and "dtype=object" in path.read_text()
    for found, expected in zip(read(path, parse_labelled), samples.examples(), strict=True):
        assert (found.paragraphs, found.labels.facts) == (expected.paragraphs, expected.labels.facts)
        assert found.labels.aliases == ("a", "b")

    shortened = {"question": "q", "context": {"title": ["T"], "sentences": [np.array(["s"] * 1001, object)]}}
    pandas.DataFrame([shortened]).to_csv(path)
    with pytest.raises(UserError, match=r"cut off or damaged at \"\.\.\."):
        list(read(path, parse_unlabelled))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_csv_from_a_spreadsheet(path, encoding):
    plain = "Is it?;Yes it is.;TRUE;\r\n" * 10_000
    head = "sep=;\r\nMy questions\r\n\r\nQuestion; Passage ;ANSWER;\r\n"
    text = f'{head}{plain};;;\r\nA café?;"A; b\nfor £5.";FALSE;\r\n'
    path.write_bytes(text.encode(encoding))
    first, *_, last = read(path, parse_labelled)
    assert (first.labels.answer, last.labels.answer, last.id) == ("yes", "no", "10000")
    assert (last.question, last.paragraphs[0].sentences) == ("A café?", ("A; b for £5.",))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"question": {"0": "q"}, "passage": {"0": "a", "1": "b"}}', 'record 2 .*"question" is missing'),
        ('question,passage\nq,"open\nr,"whole"\n', "not valid CSV"),
        ("question,passage\nq,a,b\n", "3 cells, and the header 2"),
        ("question,passage,answer\nq,a\n", "2 cells, and the header 3"),
        ('question,passage\nq,"a', "cut off in record 1"),
        ("question,passage,Passage\nq,a,b\n", "names a column twice"),
        ("name,price\nq,1\n", 'nor CSV whose header has a column "question"'),
        ("question,context\nq,\"[['T', ['cut at Excel's limit\"\n", '"context" holds a list'),
        ("question,context\nq,\"[['T', [print('x')]]]\"\n", 'damaged at "print'),
    ],
)
def test_a_bad_table_is_named_with_its_cause(path, content, cause):
    path.write_text(content)
    with pytest.raises(UserError, match=cause):
        list(read(path, parse_unlabelled))


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
@pytest.mark.parametrize("saver", ["lines", "csv", "json columns"])
def test_a_packed_file_reads_as_the_plain_one(path, module, saver):
    SAVERS[saver](samples.records(), path)
    path.write_bytes(module.compress(path.read_bytes()))
    assert list(read(path, parse_labelled)) == samples.examples()


def test_squad_in_its_own_file_and_as_the_hub_keeps_it(path):
    path.write_text(json.dumps(SQUAD))
    answered, impossible = found = list(read(path, parse_labelled))
    (paragraph,) = answered.paragraphs
    assert (paragraph.title, paragraph.sentences[1]) == ("Harn's Mill", "Lake Vesk feeds it.")
    assert (answered.labels.answer, impossible.labels.answer, answered.has_facts) == ("Lake Vesk", "", False)

    (article,) = SQUAD["data"]
    shared = {"title": article["title"], "context": article["paragraphs"][0]["context"]}
    rows = [
        shared
        | {"id": q["id"], "question": q["question"], "answers": {"text": [a["text"] for a in q["answers"]]}}
        for q in article["paragraphs"][0]["qas"]
    ]
    for saver in SAVERS.values():
        saver(rows, path)
        assert list(read(path, parse_labelled)) == found


def test_squad_is_written_and_scored_by_its_own_rules(path, tmp_path):
    path.write_text(json.dumps(SQUAD))
    out = tmp_path / "out"
    out.write_text(Submission({"a": "Vesk", "b": ""}, {"a": (), "b": ()}, "squad").to_json())
    assert json.loads(out.read_text()) == {"a": "Vesk", "b": ""}
    scores = metrics.evaluate_by_type(Submission.load(out), read_labels(str(path)))
    assert scores["answerable"] == pytest.approx({"em": 0, "f1": 2 / 3, "prec": 1, "recall": 0.5})
    assert set(scores["unanswerable"].values()) == {1}
    assert is_submission(out, ["a"]) and not is_submission(out, ["other"])
    assert not metrics.score_question(parse_labels({"context": "x", "answers": ["x", "."]}), "", ())["em"]


@pytest.mark.parametrize(
    ("label", "answer"),
    [({"answer": True}, "yes"), ({"answer": "False"}, "no"), ({"label": 0}, "no"), ({"label": True}, "yes")],
)
def test_boolq(label, answer):
    example = parse_labelled("0", {"question": "is it", "passage": "It is. It was.", **label})
    assert (example.labels.answer, example.paragraphs[0].sentences) == (answer, ("It is.", "It was."))


def test_kilt_is_told_why_it_cannot_be_answered_but_can_be_scored():
    record = {"input": ASKED, "output": [{"answer": "Lake Vesk", "provenance": [{"title": "Harn Mill"}]}]}
    for unanswerable in (record, {"input": ASKED}):
        with pytest.raises(UserError, match="KILT's layout, which holds no paragraphs"):
            parse_unlabelled("0", unanswerable)
    assert parse_labels(record).answer == "Lake Vesk"
    with pytest.raises(UserError, match="no paragraphs to answer from"):
        parse_unlabelled("0", {"question": ASKED, "golden_answers": ["Lake Vesk"], "metadata": {}})


@pytest.mark.parametrize("facts", ["", ', "supporting_facts": NaN', ', "supporting_facts": []'])
def test_a_record_without_facts_scores_its_answer_alone(path, facts):
    path.write_text('{"answer": "a1", "supporting_facts": [["T", 0]]}\n{"answer": 1889' + facts + "}")
    gold, submission = read_labels(str(path)), Submission({"0": "x", "1": "1889"}, {"0": (("T", 0),)})
    scores = metrics.evaluate(submission, gold)
    assert (scores["em"], scores["sp_em"], scores["joint_em"]) == (0.5, 1, 0)
    assert metrics.evaluate(submission, {"1": gold["1"]}) == {"em": 1, "f1": 1, "prec": 1, "recall": 1}


def test_a_table_of_questions_is_never_taken_for_predictions(path):
    for saver in SAVERS.values():
        saver(samples.records(), path)
        assert not is_submission(path, [record["_id"] for record in samples.records()])


def test_the_real_files(real_data):
    for name in ("squad2_dev.json", "boolq_dev.jsonl", "hotpot_train_answers_only_1047.json"):
        found = list(read(real_data / name, parse_labelled, limit=50))
        assert len(found) == 50 and not any(example.has_facts for example in found)


@pytest.mark.parametrize("file", sorted((samples.INPUTS / "layouts").iterdir()), ids=lambda file: file.name)
def test_a_question_as_other_tools_save_it(file):
    assert {(e.labels.answer, len(e.paragraphs)) for e in read(file, parse_labelled)} == {("Ulsa", 2)}
