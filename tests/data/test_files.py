import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amgn.data.files import read
from amgn.data.records import parse_labelled, parse_unlabelled
from amgn.errors import UserError
from amgn_train.data.questions import Questions
from tests import samples


@pytest.fixture
def load(tmp_path):
    def load(content, parse=parse_labelled):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "data").write_bytes(content)
        return list(read(tmp_path / "data", parse))

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("layout", ["array", "indented", "lines", "columnar", "after blank lines"])
def test_every_way_of_saving_reads_alike(load, layout, encoding):
    records = samples.records()
    records[0]["question"] = "Où est 東京 🙂?"
    text = {
        "array": json.dumps(records, ensure_ascii=False),
        "indented": json.dumps(records, indent=4).replace("\n", "\r\n"),
        "lines": "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\r\n",
        "columnar": "\n".join(json.dumps(samples.columnar(record)) for record in records),
        "after blank lines": "\n \n" + json.dumps(records),
    }[layout]
    assert load(text.encode(encoding)) == [parse_labelled(record["_id"], record) for record in records]


def test_parquet_and_the_hub(tmp_path, monkeypatch):
    import datasets

    table = pyarrow.Table.from_pylist([samples.columnar(record) for record in samples.records()])
    pyarrow.parquet.write_table(table, tmp_path / "data")
    assert list(read(tmp_path / "data", parse_labelled)) == samples.examples()

    hub = {("owner/set", "distractor", "train"): datasets.Dataset(table)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: hub[name, config, split])
    assert list(read("owner/set:distractor:train", parse_labelled, limit=3)) == samples.examples()[:3]
    questions = Questions("owner/set:distractor:train", None, unique_ids=True)
    hub.clear()  # A run loads it once, however many passes it makes.
    assert list(questions) == list(questions) == samples.examples()

    (tmp_path / "cut").write_bytes((tmp_path / "data").read_bytes()[:-100])
    with pytest.raises(UserError, match="cut-off Parquet"):
        list(read(tmp_path / "cut", parse_labelled))


def test_a_lone_object_is_one_record_and_a_missing_id_is_the_position(load):
    first, second = ({k: v for k, v in record.items() if k != "_id"} for record in samples.records()[:2])
    assert [example.id for example in load(first)] == ["0"]
    assert [example.id for example in load([first, second, {**first, "id": 7}])] == ["0", "1", "7"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"question": None}, '"question" is missing'),
        ({"question": " \u200b"}, "not blank"),
        ({"question": "x" * 10_001}, "limit of 10,000"),
        ({"context": "text"}, r"list of \[title, sentences\]"),
        ({"context": [["T", "one string"]]}, "list of sentences"),
        ({"context": [["T", [" ", ""]]]}, "no sentence"),
        ({"context": {"title": ["a", "b"], "sentences": [["x"]]}}, "2 titles for 1"),
        ({"context": [["T", ["x" * 100_001]]]}, "limit of 100,000"),
        ({"context": [["T", ["x"]]] * 1001}, "limit of 1,000"),
        ({"answer": None}, '"answer" is missing'),
        ({"supporting_facts": [["T", "0"]]}, "whole number"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(load, change, cause):
    records = samples.records()
    records[2] |= change
    with pytest.raises(UserError, match=rf"record 3 \(id 'train-3'\).*{cause}"):
        load(records)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no records"),
        (b"[]", "no records"),
        (b"[1]", "must be a JSON object"),
        (b'[{"question": "a', "cut off"),
        (b"<html>", "not valid JSON"),
        (b'{"question": "caf\xe9"}', "UTF-8"),
        (b"PK\x03\x04", "compressed archive"),
        (gzip.compress(b'{"question": "a"}', mtime=0)[:-9], "truncated download"),
        (gzip.compress(b"[]", mtime=0)[:-8] + bytes(8), "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (samples.records()[:1] * 2, "repeats the id 'train-1' of record 1"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(load, content, cause):
    with pytest.raises(UserError, match=cause):
        load(content)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 3) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["title", "sentences", "sent_id"]), inner)
    ),
)


@given(
    key=st.sampled_from(["_id", "question", "context", "answer", "supporting_facts", "type"]),
    value=json_values,
)
def test_any_value_in_any_field_is_read_or_refused(load, key, value):
    try:
        (example,) = load([samples.records()[0] | {key: value}])
    except UserError as error:
        assert "record 1" in str(error)
    else:
        assert example.readable() and isinstance(example.labels.answer, str)


def test_labels_are_not_read_for_prediction(load):
    broken = [record | {"answer": 5, "supporting_facts": "?"} for record in samples.records()]
    assert load(broken, parse_unlabelled) == load(samples.records(), parse_unlabelled)


def test_a_large_file_is_streamed(tmp_path):
    record = {"question": "q", "context": [["T", ["word " * 2000]]]}
    (tmp_path / "data").write_text(json.dumps([record] * 1000))
    tracemalloc.start()
    count = sum(1 for _ in read(tmp_path / "data", parse_unlabelled))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000 and peak < (tmp_path / "data").stat().st_size / 5


def test_real_layouts(real_data):
    refused = {"git_lfs_pointer.jsonl": "Git LFS pointer", "truncated_download.json": "truncated download"}
    paths = sorted((real_data / "layouts").iterdir())
    assert len(paths) > len(refused)
    for path in paths:
        if path.name in refused:
            with pytest.raises(UserError, match=refused[path.name]):
                list(read(path, parse_unlabelled))
        else:
            found = list(read(path, parse_unlabelled if "no_answer" in path.name else parse_labelled))
            assert len(found) >= 5 and all(example.question and example.paragraphs for example in found)
