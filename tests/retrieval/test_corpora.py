"""Corpora: their layouts, packing and streaming."""

import bz2
import gzip
import io
import json
import lzma
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amgn import Collection
from amgn.commands.index import index_documents
from amgn.errors import UserError
from amgn.retrieval.documents import limits
from amgn.utils import json_text


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def cited(source):
    """Each sentence by the fact that cites it."""
    paragraphs = (passage.paragraph() for passage in Collection.read(source))
    return {p.cite(at): text for p in paragraphs for at, text in enumerate(p.sentences)}


def shard(title):
    record = {"id": "12", "url": "u", "title": title, "text": ["It is old.", " It is cold."]}
    return bz2.compress(lines(record | {"charoffset": [[[0, 2]]], "text_with_links": ["<a>It</a>"]}))


def archive(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:bz2") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return content.getvalue()


@pytest.mark.parametrize(
    ("record", "id"),
    [
        ({"title": "A &amp; B", "text": "It is old. It is cold."}, None),
        ({"title": "A &amp; B", "sentences": ["It is old.", " It is\ncold."]}, None),
        ({"_id": "d1", "title": "A &amp; B", "text": "It is old. It is cold.", "metadata": {"a": 1}}, "d1"),
        ({"id": 7, "contents": '"A &amp; B"\nIt is old. It is cold.'}, "7"),
        ({"id": "7", "title": "A &amp; B", "contents": "A &amp; B\nIt is old. It is cold."}, "7"),
    ],
    ids=["text", "sentences", "BEIR", "FlashRAG", "FlashRAG, titled"],
)
@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".xz", lzma.compress)])
def test_each_layout_gives_a_paragraph_that_is_cited_as_it_is_spelt(folder, record, id, suffix, pack):
    (paragraph,) = Collection.read(
        folder({f"corpus.jsonl{suffix}": pack(b"\n" + lines(record))})
    ).everything()
    assert (paragraph.layout()[0], paragraph.id, paragraph.line) == ("A & B: It is old. It is cold.", id, 2)
    assert paragraph.cite(1) == ("A &amp; B", 1)


def test_hotpotqas_dump_is_read_packed_or_unpacked(folder):
    shards = {"dump/AA/wiki_00.bz2": shard("Oslo"), "dump/AB/wiki_01.bz2": shard("Rome")}
    root = folder({**shards, "dump.tar.bz2": archive(shards | {"dump/._AA": b"\0"})})
    assert cited(root / "dump") == cited(root / "dump.tar.bz2")
    last = Collection.read(root / "dump.tar.bz2").everything()[-1]
    assert last.layout()[0] == "Rome: It is old. It is cold." and last.file.endswith(
        "bz2/dump/AB/wiki_01.bz2"
    )


def test_a_record_with_other_fields_is_read_whole_and_keeps_its_id(folder):
    record = {"id": "n4", "title": "Leak", "text": "It is old. It leaks.", "note": "Long" + " word" * 137}
    found = cited(folder({"a.jsonl": lines(record)}))
    assert list(found.values())[:2] == ["It is old.", "It leaks."] and found["Leak", 2].startswith(
        "id: n4; note: Long"
    )
    assert {passage.id for passage in Collection.read(folder({}))} == {"n4"}


def test_file_names_are_in_the_titles_only_of_records_with_no_id_and_no_sentences(folder):
    records = {
        "bath": {"text": "A."},
        "hull": {"text": "B.", "id": 1},
        "york": {"sentences": ["C."], "staff": 4},
    }
    root = folder({f"{name}.jsonl": lines({"title": "Hours", **fields}) for name, fields in records.items()})
    found = [paragraph.layout()[0] for paragraph in Collection.read(root).everything()]
    assert found == ["Hours (bath): A.", "Hours: B.", "Hours: C. staff: 4"]


@given(lengths=st.lists(st.sampled_from([0, 1, 60, 900]), max_size=8), split=st.booleans())
def test_sentences_keep_their_numbers_when_a_long_record_is_cut(tmp_path_factory, lengths, split):
    lengths = lengths if split else [min(length, 100) for length in lengths if length]
    sentences = [
        "First.",
        *(f"Part{n}{' word' * length}." if length else "" for n, length in enumerate(lengths)),
    ]
    path = tmp_path_factory.mktemp("corpus") / "a.jsonl"
    path.write_bytes(lines({"title": "T", "text": sentences if split else " ".join(sentences)}))
    found = {fact: text for fact, text in cited(path).items() if text}
    assert found == {("T", n): text for n, text in enumerate(sentences) if text}


@given(chunk=st.integers(1, 40), indent=st.sampled_from([None, 1]))
def test_records_and_lines_do_not_depend_on_how_the_file_is_streamed(tmp_path_factory, chunk, indent):
    path = tmp_path_factory.mktemp("corpus") / "a.json"
    path.write_text(json.dumps([{"title": f"T{n}", "text": "Malmö. " * n} for n in range(6)], indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_CHUNK", chunk)
        found = [(p.title, p.text.count("Malmö"), p.line) for p in Collection.read(path)]
    assert found == [(f"T{n}", n, 2 + 4 * n if indent else 1) for n in range(6)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl.gz", gzip.compress(lines(*range(999)))[:-20], "cut off, as by a truncated download"),
        ("a.jsonl.bz2", b"BZh9" + b"x" * 99, "it is damaged"),
        ("a.jsonl.gz", gzip.compress('"Malmö"'.encode("cp1252")), "Save it as UTF-8"),
        ("a.jsonl.gz", gzip.compress(b" " * 2_000_000), "over the limit of 1 MB.*amgn index"),
        ("a.gz", gzip.compress(b"1"), "such as corpus.jsonl.gz"),
        ("a.tar", b"x" * 999, "it is damaged"),
        ("a.tar.bz2", archive({"wiki_00.bz2": shard("Oslo")})[:-30], "cut off"),
        ("a.tar.bz2", archive({"notes.txt": b"A."}), "it holds notes.txt. Unpack it"),
        ("a.tar.bz2", archive({"b.jsonl": b"1\n{,}"}), "b.jsonl: the record at line 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_corpus_is_named(load, monkeypatch, name, content, cause):
    monkeypatch.setattr(limits, "MAX_BYTES", 1_000_000)
    with pytest.raises(UserError, match=cause):
        load(content, name)


def test_an_index_takes_a_corpus_that_is_too_large_for_memory(folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100)
    root = folder({"a.jsonl": lines(*({"id": n, "text": "A pump."} for n in range(20)))})
    with pytest.raises(UserError, match="over the limit"):
        Collection.read(root / "a.jsonl")
    index_documents([root / "a.jsonl"], root / "index")
    assert len(Collection.open(root / "index")) == 20
