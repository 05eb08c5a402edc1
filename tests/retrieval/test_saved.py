"""An index on disk: making, updating and opening one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn import Collection
from amgn.commands.index import index_documents
from amgn.errors import UserError
from amgn.retrieval import folder as saved_folder
from amgn.retrieval import indexing
from amgn.retrieval.documents import limits
from bench.model import kills

SAVED = Path(__file__).parents[1] / "saved/index-1"


def held(collection):
    return sorted((p.file, p.line, p.title, p.text) for p in collection)


def opened(folder):
    warned = []
    return Collection.open(folder, warned.append), warned


@pytest.fixture
def read(monkeypatch):
    """The names of the files that indexing has read."""
    names, real = [], indexing.read_blocks
    monkeypatch.setattr(indexing, "read_blocks", lambda path, *a: names.append(path.name) or real(path, *a))
    return names


def test_a_rerun_reads_only_what_has_changed_and_opening_names_it(folder, read, capsys):
    root = folder({f"docs/{name}.txt": f"In {name}." for name in "abcd"})
    docs, out = root / "docs", root / "docs/index"
    index_documents([docs], out)
    first, warned = opened(out)
    assert len(first) == 4 and not warned

    os.utime(docs / "a.txt", (1, 1))
    index_documents([docs], out)
    assert read == ["a.txt", "b.txt", "c.txt", "d.txt"] and opened(out)[0].edition == first.edition

    os.utime(docs / "a.txt", (2, 2))
    folder({"docs/b.txt": "In B.", "docs/e.txt": "In e."})
    (docs / "c.txt").unlink()
    (warning,) = opened(out)[1]
    assert all(said in warning for said in ("b.txt (changed)", "c.txt (gone)", "e.txt (new)"))
    assert "a.txt" not in warning
    index_documents([docs], out)
    assert read[4:] == ["b.txt", "e.txt"] and "2 read, 2 unchanged, 1 removed" in capsys.readouterr().out
    second, warned = opened(out)
    assert not warned and second.edition != first.edition
    assert [p.text for p in first] == ["In a.", "In b.", "In c.", "In d."]  # It was open all along.


_files = st.dictionaries(
    st.sampled_from(["a.txt", "b.md", "x/a.txt", "x/c.jsonl"]),
    st.sampled_from(['"One."', '"Two."\n\n"Three."', '"Four."\n{', "\0"]),
)


@settings(max_examples=8)
@given(states=st.lists(_files, min_size=2, max_size=3))
def test_any_changes_leave_what_a_fresh_reading_gives(tmp_path_factory, states):
    root = tmp_path_factory.mktemp("changes")
    for moment, files in enumerate(states):
        shutil.rmtree(root / "docs", ignore_errors=True)
        (root / "docs/x").mkdir(parents=True)
        for name, text in {**files, "x/z.txt": "Last."}.items():
            (root / "docs" / name).write_text(text)
            os.utime(root / "docs" / name, (moment, moment))
        index_documents([root / "docs"], root / "index")
    (saved, warned), fresh = opened(root / "index"), Collection.read(root / "docs", print)
    assert (held(saved), saved.left_out, warned) == (held(fresh), fresh.left_out, [])


def test_a_saved_collection_searches_alike_and_moves_with_its_files(folder, monkeypatch, read):
    text = "".join(f"# Hall {n}\nIt adjoins Hall {n * 7 % 60}.\n" for n in range(60))
    monkeypatch.chdir(folder({"site/docs/a.md": text, "site/docs/b.txt": "A gate."}))
    collection = Collection.read("site/docs")
    collection.save("site/index")
    assert Collection.read("site/index").example("What adjoins hall 7?") == collection.example(
        "What adjoins hall 7?"
    )
    Path("site").rename("moved")
    monkeypatch.chdir("moved/docs")
    moved, warned = opened("../index")
    assert not warned and {p.file for p in moved} == {"a.md", "b.txt"}
    moved.save("../index")
    index_documents([Path(".")], Path("../index"))
    assert read == ["a.md", "b.txt"] and held(opened("../index")[0]) == held(moved)


def test_texts_keep_their_ids_when_saved(tmp_path):
    Collection.from_texts(
        ["It is old. It leaks.", ["C.", "", "D."]], titles=["", "R&amp;D"], ids=[7, "x"]
    ).save(tmp_path)
    first, second = Collection.open(tmp_path).everything()
    assert (first.id, first.title, first.sentences, first.cite(1)) == (
        "7",
        "",
        ("It is old.", "It leaks."),
        ("7", 1),
    )
    assert (second.id, second.display_title, second.cite(2), second.file) == (
        "x",
        "R&D",
        ("R&amp;D", 2),
        None,
    )
    assert [p.id for p in Collection.from_texts({"a": "Same.", "b": "Same."})] == ["a", "b"]


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ("A text.", {}, "texts must be a list"),
        ([1], {}, "a string or a list of sentences"),
        (["A."], {"ids": [1, 2]}, "2 ids for 1 texts"),
        (["A.", "B."], {"ids": [1, "1"]}, "an id of its own"),
        (["A."], {"titles": [None]}, "a title must be"),
        ([" "], {}, "all blank"),
        (["A."] * 3, {}, "limit of 2 paragraphs"),
    ],
)
def test_bad_texts_are_named(monkeypatch, texts, options, cause):
    monkeypatch.setattr(limits, "MAX_PASSAGES", 2)
    with pytest.raises(UserError, match=cause):
        Collection.from_texts(texts, **options)


def test_a_failure_leaves_the_previous_index_or_nothing(folder, monkeypatch):
    root = folder({"a.txt": "One.", "bad.jsonl": '"Two."\n{', "many.txt": "A\n\nB\n\nC"})
    monkeypatch.setattr(limits, "MAX_SAVED_PASSAGES", 3)
    index_documents([root / "a.txt"], root / "old")
    for out in ("old", "new"):
        for name, cause in (("bad.jsonl", "line 2 is not valid JSON"), ("many.txt", "limit of 3 paragraphs")):
            with pytest.raises(UserError, match=cause):
                index_documents([root / "a.txt", root / name], root / out)
    assert [p.text for p in Collection.open(root / "old")] == ["One."] and not (root / "new").exists()


def test_only_an_index_or_an_empty_folder_is_written_and_by_one_command(folder, monkeypatch):
    root = folder({"docs/a.txt": "One."})
    for out in (root / "docs", root / "docs/a.txt"):
        with pytest.raises(UserError, match="exists and is not an index"):
            index_documents([root / "docs"], out)
    assert os.listdir(root / "docs") == ["a.txt"]
    index_documents([root / "docs"], root / "index")
    with pytest.raises(UserError, match="cannot be among documents"):
        Collection.read([root / "index", root / "docs"])
    monkeypatch.setattr(saved_folder, "_LOCK_SECONDS", 0)
    with saved_folder.write_index(root / "index"), pytest.raises(UserError, match="another command"):
        index_documents([root / "docs"], root / "index")


def test_a_kill_leaves_the_previous_index_whole(tmp_path):
    assert kills.outcomes(tmp_path, passages=1_000, kills=2)["previous"]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "saved"))
    return Path("index")


def test_format_1_opens_searches_and_updates(saved, read):
    collection, warned = opened(saved)
    assert (len(collection), warned) == (63, [])
    paragraphs = collection.example("Which cafés adjoin the LARKFIELD halls?").paragraphs
    found = {p.title: (p.sentences, p.cite(0), p.id, p.file, p.line) for p in paragraphs}
    assert found["Larkfield (notes)"][3:] == ("documents/notes.md", 3)
    assert found["Tea & Cake"] == (
        ("Ida bakes.", "", "She sells tea."),
        ("Tea &amp; Cake", 0),
        "t",
        "documents/corpus.jsonl",
        1,
    )
    assert [p.title for p in collection.bm25("ADJOINED Malmo", 5)] == ["Larkfield (notes)"]
    Path("documents/notes.md").write_text("Shut.")
    index_documents([Path("documents")], saved)
    assert read == ["notes.md"] and len(Collection.open(saved)) == 62


def test_all_its_files_are_as_open_as_any_new_file(tmp_path):
    Collection.from_texts(["One."]).save(tmp_path)
    (tmp_path / "plain").touch()
    assert len({path.stat().st_mode & 0o444 for path in tmp_path.iterdir() if path.suffix != ".lock"}) == 1


def test_an_index_opens_where_it_cannot_be_written(saved, monkeypatch):
    before = sorted(os.listdir(saved))
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert len(list(Collection.open(saved))) == 63 and sorted(os.listdir(saved)) == before


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("amgn-index.json", lambda _: json.dumps({"format_version": 2}).encode(), "format 2.*Upgrade amgn"),
        ("amgn-index.json", None, "is not an index"),
        ("meta.json", None, "not finished"),
        ("meta.json", lambda content: content[:50], "is damaged"),
        ("*.term", None, "is damaged"),
        ("*.idx", lambda content: content[:50], "is damaged"),
        ("*.store", lambda content: content.replace(b"bakes", b"makes"), "checksum"),
    ],
)
def test_a_later_unfinished_or_damaged_index_is_named(saved, pattern, damage, cause):
    for path in saved.glob(pattern):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(UserError, match=cause):
        list(Collection.open(saved))


def test_retrieval_imports_no_heavy_library():
    script = (
        "import sys, amgn.retrieval; print({'spacy', 'scipy', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
