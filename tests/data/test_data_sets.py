"""2WikiMultihopQA, MuSiQue, FlashRAG's layout and Arrow."""

import json

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amgn.data import metrics
from amgn.data.files import read
from amgn.data.gold import read_labels
from amgn.data.records import parse_labelled, parse_labels, parse_unlabelled
from amgn.data.submission import Submission
from amgn.errors import UserError
from amgn.text.sentences import split_sentences, wrap
from tests import samples

TWINS = {
    "id": "3hop1__1_2_3",
    "question": "Where does the river end?",
    "answer": "Port of Le Havre",
    "answer_aliases": ["Le Havre"],
    "answerable": True,
    "paragraphs": [
        {"idx": 7, "title": "Seine", "paragraph_text": "Le Havre sells seine nets.", "is_supporting": False},
        {
            "idx": 3,
            "title": "Seine",
            "paragraph_text": "A river. It ends at Le Havre.",
            "is_supporting": True,
        },
    ],
}


@pytest.mark.parametrize("name", ["sentences", "content"])
def test_flashrag(name):
    for record, expected in zip(samples.records(), samples.examples(), strict=True):
        inner = samples.columnar(record)
        inner["context"][name] = inner["context"].pop("sentences")
        outer = {
            "question": inner.pop("question"),
            "golden_answers": [inner.pop("answer")],
            "metadata": inner,
        }
        assert parse_labelled(record["_id"], outer) == expected
    assert parse_labels(outer | {"golden_answers": ["a", "b"]}).aliases == ("b",)


def test_arrow(tmp_path):
    import datasets

    rows = [samples.columnar(record) for record in samples.records()]
    saved, table = datasets.Dataset.from_list(rows), pyarrow.Table.from_pylist(rows)
    saved.with_format("numpy").save_to_disk(tmp_path / "shards", num_shards=3)
    datasets.DatasetDict(dev=saved).save_to_disk(tmp_path / "one")
    datasets.DatasetDict(dev=saved, train=saved).save_to_disk(tmp_path / "two")
    with pyarrow.ipc.new_file(tmp_path / "file", table.schema) as writer:
        writer.write_table(table)
    (stream,) = (tmp_path / "two/dev").glob("*.arrow")
    for source in ("shards", "one", "two/dev", "file", stream):
        assert list(read(tmp_path / source, parse_labelled)) == samples.examples()

    with pytest.raises(UserError, match=r"Name one: .*dev"):
        list(read(tmp_path / "two", parse_labelled))
    stream.write_bytes(stream.read_bytes()[:-500])
    next((tmp_path / "shards").glob("*.arrow")).unlink()
    causes = {".": "did not write", stream: "cut-off", "two/dev": "damaged", "shards": "incomplete"}
    for source, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            list(read(tmp_path / source, parse_labelled))


def test_musique_tells_paragraphs_of_one_title_apart():
    example = parse_labelled("id", TWINS)
    assert (example.gold(), example.labels.facts, example.labels.type) == ([1], (3,), "3hop")
    assert example.is_covered_by([1]) and not example.is_covered_by([0])
    features = samples.featurizer()(example, [0, 1])
    _, first, last = features.answer
    assert (
        features.support == [0, 1, 1] and features.token_paragraph[first] == 1 and not any(features.dropped)
    )
    assert (
        example.paragraphs[1].layout()[0][features.char_start[first] : features.char_end[last]] == "Le Havre"
    )


def test_indices_may_have_a_decimal_point(tmp_path):
    floated = [paragraph | {"idx": float(paragraph["idx"])} for paragraph in TWINS["paragraphs"]]
    records = [TWINS | {"paragraphs": floated}, {"answer": "a", "supporting_facts": [["T", 1.0]]}]
    (tmp_path / "gold").write_text(json.dumps(records))
    assert (
        json.dumps([labels.facts for labels in read_labels(str(tmp_path / "gold")).values()])
        == '[[3], [["T", 1]]]'
    )
    for index in (1.5, float("nan"), float("inf"), True):
        with pytest.raises(UserError, match="whole number"):
            parse_labels({"answer": "a", "supporting_facts": [["T", index]]})


def test_musique_scores_aliases_and_whole_paragraphs():
    scores = metrics.score_question(parse_labels(TWINS), "le havre.", [3, 7])
    assert [scores[key] for key in ("em", "f1", "sp_prec", "sp_recall")] == [1, 1, 0.5, 1]
    assert metrics.answer_score("no", "no way", "musique").f1 == pytest.approx(2 / 3)
    assert metrics.answer_score("The", "a", "musique").f1 == 1 and metrics.answer_score("The", "a").f1 == 0


def test_2wiki_ignores_the_case_of_titles_and_takes_an_alias_file(tmp_path):
    record = {"answer": "France", "answer_id": "Q142", "supporting_facts": [["Seine", 0]]}
    (tmp_path / "gold").write_text(json.dumps([record | {"evidences": []}, record | {"answer_id": "Q1"}]))
    (tmp_path / "names").write_text(json.dumps({"Q_id": "Q142", "aliases": ["FR"], "demonyms": ["French"]}))
    gold = read_labels(str(tmp_path / "gold"), tmp_path / "names")
    assert [metrics.score_question(g, "French", [("SEINE", 0)])["joint_em"] for g in gold.values()] == [1, 0]
    assert metrics.score_question(gold["1"], "France", [("SEINE", 0)])["sp_f1"] == 0


@pytest.mark.parametrize("count", [1, 2])
def test_musiques_prediction_file_reads_back(tmp_path, count):
    submission = Submission(dict.fromkeys("ab"[:count], "x"), dict.fromkeys("ab"[:count], (3, 7)), "musique")
    (tmp_path / "out").write_text(submission.to_json())
    assert Submission.load(tmp_path / "out") == submission
    expected = {
        "id": "a",
        "predicted_answer": "x",
        "predicted_support_idxs": [3, 7],
        "predicted_answerable": True,
    }
    assert json.loads(submission.to_json().splitlines()[0]) == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answerable": False}, "MuSiQue-Ans"),
        ({"paragraphs": TWINS["paragraphs"][:1] * 2}, "its own whole number"),
        ({"paragraphs": ["text"]}, "list of objects"),
        ({"paragraphs": [TWINS["paragraphs"][0] | {"is_supporting": "false"}]}, "true or false"),
        ({"paragraphs": [TWINS["paragraphs"][0] | {"paragraph_text": "x" * 100_001}]}, "limit of 100,000"),
        ({"answer_aliases": "Le Havre"}, "list of texts"),
        ({"question": "Wh\udce9re?"}, "not valid Unicode"),
    ],
)
def test_a_bad_musique_record_is_named(change, cause):
    with pytest.raises(UserError, match=cause):
        parse_labelled("id", TWINS | change)


def test_sentences_keep_their_quotes_and_abbreviations():
    text = 'Dr. No saw St. Paul.\n"Yahoo! is old," he said. (So it is.) End'
    assert split_sentences(text) == [
        "Dr. No saw St. Paul.",
        '"Yahoo! is old," he said.',
        "(So it is.)",
        "End",
    ]


@given(text=samples.messy_text, width=st.integers(1, 9))
def test_splitting_loses_no_character(text, width):
    pieces = wrap(text, width)
    assert all(0 < len(piece) <= width for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert " ".join(split_sentences(text)) == " ".join(text.split())


@pytest.mark.parametrize(
    ("name", "convention"), [("2wiki_dev.json", "2wiki"), ("musique_dev.jsonl", "musique")]
)
def test_the_real_files(real_data, name, convention):
    for example in read(real_data / name, parse_labelled, limit=40):
        assert example.convention == convention and 2 <= len(example.distinct(example.gold())) <= 4
    assert next(read(real_data / name, parse_unlabelled)).labels is None
