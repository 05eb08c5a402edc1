"""An index on disk: making, updating and opening one."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn import Collection
from amgn.commands.index import index_documents
from amgn.errors import UserError
from amgn.retrieval import folder as saved_folder
from amgn.retrieval import indexing, segments
from amgn.retrieval.documents import limits
from amgn.retrieval.index import Writer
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
    with (
        saved_folder.write_index(root / "index", lambda _: 0),
        pytest.raises(UserError, match="another command"),
    ):
        index_documents([root / "docs"], root / "index")


def test_a_kill_leaves_the_previous_index_whole(tmp_path):
    assert kills.outcomes(tmp_path, passages=1_000, kills=3)["previous"]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "saved"))
    return Path("index")


def test_format_1_opens_searches_and_updates(saved, read):
    collection, warned = opened(saved)
    assert (
        len(collection) == 63 and "is converted" in warned[0] and "notes.md (read by an earlier" in warned[1]
    )
    assert all(path.read_bytes() == (saved / path.name).read_bytes() for path in (SAVED / "index").iterdir())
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
    assert [p.title for p in collection.search("ADJOINED Malmo", 5)] == ["Larkfield (notes)"]
    Path("documents/notes.md").write_text("Shut.")
    index_documents([Path("documents")], saved)
    updated, warned = opened(saved)
    assert (read, len(updated), warned) == (["corpus.jsonl", "notes.md"], 62, [])


def test_format_2_opens_as_it_is_and_finds_what_format_1_does(saved):
    former = opened(saved)[0]
    collection, warned = opened(shutil.copytree(SAVED.parent / "index-2/index", "second"))
    assert [p.text for p in collection] == [p.text for p in former] and len(collection) == 63
    assert not any("converted" in warning for warning in warned)
    assert [p.title for p in collection.search("ADJOINED Malmo", 5)] == ["Larkfield (notes)"]


def test_format_1_is_converted_whole_when_a_file_is_added(saved):
    before = held(opened(saved)[0])
    Path("new.txt").write_text("New.")
    index_documents([Path("new.txt")], saved)
    collection, (warning,) = opened(saved)
    assert [(*p[:2], p[3]) for p in held(collection)] == [
        *((*p[:2], p[3]) for p in before),
        ("new.txt", 1, "New."),
    ]
    assert "converted" not in warning and collection.search("Malmo", 1)
    assert json.loads((saved / "amgn-index.json").read_text()) == {"format_version": 2}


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
        ("amgn-index.json", lambda _: json.dumps({"format_version": 3}).encode(), "format 3.*Upgrade amgn"),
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


def texts(folder):
    return sorted(passage.text for passage in opened(folder)[0])


def test_indexing_adds_and_only_pruning_or_leaving_a_named_folder_removes(folder, capsys):
    root = folder(
        {"bath/hours.txt": "Bath.", "bath/.own.txt": "Own.", "bath/x.txt": "X.", "york/hours.txt": "York."}
    )
    out = root / "index"
    Collection.from_texts(["Held."]).save(out)
    index_documents([root / "bath", root / "bath/.own.txt"], out)
    (root / "bath/x.txt").unlink()
    index_documents([root / "york"], out)
    assert texts(out) == ["Bath.", "Held.", "Own.", "X.", "York."]
    assert {"hours (bath)", "hours (york)"} < {passage.title for passage in opened(out)[0]}
    index_documents([root / "bath"], out)
    assert texts(out) == ["Bath.", "Held.", "Own.", "York."] and not opened(out)[1]
    assert capsys.readouterr().out.endswith("1 removed. 1 passages were removed.\n")
    index_documents([root / "york"], out, prune=True)
    assert texts(out) == ["York."] and not opened(out)[1]
    assert capsys.readouterr().out.endswith("2 removed. 3 passages were removed.\n")
    (root / "york/hours.txt").unlink()
    index_documents([root / "york"], out)
    assert texts(out) == []


@settings(max_examples=6)
@given(changes=st.lists(st.tuples(st.sampled_from("abcd"), st.booleans()), min_size=6, max_size=12))
def test_no_removed_word_stays_on_the_disk_and_no_other_is_lost(tmp_path_factory, changes):
    root, current, gone = tmp_path_factory.mktemp("purged"), {}, set()
    docs, out = root / "docs", root / "index"
    docs.mkdir()
    for number, (name, stays) in enumerate([("z", True), *changes]):
        gone |= {current.pop(name, None)} - {None}
        (docs / f"{name}.txt").unlink(missing_ok=True)
        if stays:
            current[name] = f"{chr(0x3B1 + number)}qzvxkjw{number}y"
            (docs / f"{name}.txt").write_text(current[name])
        index_documents([docs], out)
        stored = b"".join(path.read_bytes() for path in out.iterdir())
        assert texts(out) == sorted(current.values()) and not segments.with_removed_text(out)
        assert not any(word[1:].encode() in stored for word in gone)
        committed = json.loads((out / "meta.json").read_text())["segments"]
        assert len(list(out.glob("*.store"))) == len(committed)


def test_a_file_that_reaches_over_several_segments_survives_a_purge(folder, monkeypatch):
    root = folder(
        {"docs/a.txt": "Gone.", "docs/b.txt": "\n\n".join(f"Line {n}." for n in range(9)), "docs/c.txt": "C."}
    )
    add = Writer.add

    def in_small_segments(self, passage, source, position):
        add(self, passage, source, position)
        if passage.body == "Line 4.":
            self.commit()

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "add", in_small_segments)
        index_documents([root / "docs"], root / "index")
    (root / "docs/a.txt").unlink()
    index_documents([root / "docs"], root / "index")
    assert [p.text for p in opened(root / "index")[0]] == [*(f"Line {n}." for n in range(9)), "C."]
    assert not segments.with_removed_text(root / "index")


def test_a_file_of_the_same_size_and_date_is_read_again(folder):
    root = folder({"a.txt": "One.", "b.txt": "Two."})
    os.utime(root / "a.txt", (1, 1))
    index_documents([root / "a.txt"], root / "index")
    os.utime(root / "b.txt", (1, 1))
    (root / "b.txt").replace(root / "a.txt")
    assert "a.txt (changed)" in opened(root / "index")[1][0]
    index_documents([root / "a.txt"], root / "index")
    assert texts(root / "index") == ["Two."]


@pytest.mark.parametrize(
    ("file", "within", "expected"),
    [(0o644, 0o755, 0o44), (0o600, 0o755, 0), (0o640, 0o755, 0o40), (0o644, 0o700, 0)],
)
def test_an_index_is_no_more_readable_than_its_documents(file, within, expected):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (root / "docs").mkdir()
        (root / "docs/a.txt").write_text("One.")
        for path, mode in ((root, 0o755), (root / "docs", within), (root / "docs/a.txt", file)):
            path.chmod(mode)
        index_documents([root / "docs"], root / "index")
        Collection.read(root / "docs").save(root / "saved")
        Collection.open(root / "index").save(root / "copy")
        for out in (root / name for name in ("index", "saved", "copy")):
            files = [out, *(path for path in out.iterdir() if path.suffix != ".lock")]
            assert {path.stat().st_mode & 0o44 for path in files} == {expected}


def test_a_first_run_that_fails_leaves_what_someone_put_in_its_folder(folder, monkeypatch):
    root = folder({"a.txt": "One."})

    def interrupted(*_):
        (root / "index/mine.txt").write_text("Mine.")
        raise KeyboardInterrupt

    monkeypatch.setattr(indexing, "read_blocks", interrupted)
    with pytest.raises(KeyboardInterrupt):
        index_documents([root / "a.txt"], root / "index")
    assert os.listdir(root / "index") == ["mine.txt"]


@pytest.mark.parametrize("suffix", ["term", "idx", "fast", "fieldnorm", "store"])
def test_indexing_refuses_damage_anywhere(saved, suffix):
    (path,) = saved.glob(f"*.{suffix}")
    content = path.read_bytes()
    path.write_bytes(content[:40] + bytes(byte ^ 1 for byte in content[40:56]) + content[56:])
    with pytest.raises(UserError, match="is damaged"):
        index_documents([Path("documents")], saved)


@pytest.mark.parametrize("most_bytes", [0, 300, 5_000])
def test_a_full_disk_is_one_line_and_costs_nothing(folder, most_bytes):
    root = folder({"a.txt": "One.", "b.txt": "\n\n".join(f"Line {n}." for n in range(2_000))})
    index_documents([root / "a.txt"], root / "index")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        with pytest.raises((UserError, OSError), match=r"disk full|too large"):
            index_documents([root / "b.txt"], root / "index")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert texts(root / "index") == ["One."]
