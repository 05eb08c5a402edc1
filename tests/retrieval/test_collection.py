"""Which files are read, and which passages a question gets."""

import os

import pytest

from amgn import Collection
from amgn.errors import UserError
from tests.samples import INPUTS


def titles(source, question):
    return [paragraph.title for paragraph in Collection.read(source).example(question).paragraphs]


def test_folders_give_their_documents_once_and_name_the_rest(folder):
    names = ("b.MD", "sub/a.txt", ".git/c.txt", "._b.md", ".secret.md", "photo.png")
    page = '<meta name="generator" content="amgn"><p>An earlier answer'
    root = folder({name: f"In {name}." for name in names} | {"bad.txt": b"\0\1\2", "why.html": page})
    (root / "sub/loop").symlink_to(root)
    (root / "open.md").symlink_to(root / ".secret.md")
    os.mkfifo(root / "pipe.txt")
    with pytest.warns(UserWarning) as warned:
        collection = Collection.read([root, root / "b.MD"])
    assert [p.text for p in collection] == ["In b.MD.", "In sub/a.txt."]
    assert {os.path.relpath(name, root): cause for name, cause in collection.left_out.items()} == {
        ".secret.md": "hidden",
        "photo.png": ".png is not read in folders",
        "sub/loop": "a link",
        "open.md": "a link",
        "pipe.txt": "not a regular file",
        "bad.txt": "not a text file",
        "why.html": "it is a page that amgn wrote",
    }
    assert len(warned) == 1 and all(name in str(warned[0].message) for name in collection.left_out)


def test_a_folder_with_nothing_to_read_names_its_files(folder):
    with pytest.raises(UserError, match=r"hold no text; left out: .*a\.pdf"):
        Collection.read(folder({"a.pdf": "x"}))


@pytest.mark.parametrize(
    "documents", [["Some text. " * 999], "A short text.", "", [("Title", ["Text."])], None, b"a"]
)
def test_text_in_place_of_a_path_is_told_what_to_pass(documents):
    with pytest.raises(ValueError, match=r"paths of files and folders.*pipeline\(question") as caught:
        Collection.read(documents)
    assert len(str(caught.value)) < 300


def test_the_names_that_tell_files_apart_are_in_titles(folder):
    root = folder(
        {f"shops/{town}/hours.txt": f"It shuts at {n}." for n, town in enumerate(["bath", "new_york"])}
    )
    assert titles(root, "When?") == ["hours (bath)", "hours (new york)"]
    folder({"logs/2024-03-01.md": "# Visit\nRain.", "logs/rivers.md": "# Rivers\nWide."})
    assert titles(root / "logs", "When?") == ["Visit (2024-03-01)", "Rivers"]
    assert titles(root / "logs/2024-03-01.md", "When?") == ["Visit"]


def test_a_second_hop_follows_a_title_that_shares_no_word_with_the_question(folder):
    filler = "".join(f"# Note {n}\n\nA museum has {n} rooms.\n\n" for n in range(200))
    root = folder({"a.md": f"{filler}# Louvre\n\nA museum in Paris.\n\n# Paris (city)\n\nOn the Seine.\n\n?"})
    collection, question = Collection.read(root), "Which river is by the Louvre museum?"
    first = [paragraph.title for paragraph in collection.search(question, 50)]
    assert (len(first), first[0]) == (50, "Louvre") and "Paris (city)" not in first
    assert "Paris (city)" in titles(root, question)
    assert collection.search("Is it the?", 50) == collection.search("zzz", 50) == []


def test_a_heading_is_followed_from_a_mention_in_lower_case(folder):
    filler = "".join(f"# Note {n}\n\nA pump has {n} parts.\n\n" for n in range(60))
    root = folder({"a.md": f"{filler}# Falcon\n\nThis pump has a gold seal.\n\n# Gold seal\n\nFive years."})
    assert "Gold seal" in titles(root, "How long does the part in the Falcon pump last?")


def test_search_reads_folders_and_every_heading(folder):
    text = "# Site\n" + "".join(f"## Hall {n}\n### Hours\nIt shuts at ten.\n" for n in range(60))
    collection = Collection.read(folder({"bath/a.md": text, "york/a.md": text}))
    best = collection.search("When does hall 7 in YORK shut?", 1)[0]
    assert best.title == "york: Site: Hall 7: Hours"


def test_a_copy_is_a_candidate_only_if_its_file_is_named(folder):
    root = folder({f"{town}/hours.txt": "It shuts at 5." for town in ("bath", "hull", "york")})
    assert titles(root, "When does it shut?") == ["hours (bath)"]
    assert titles(root, "When does York shut?") == ["hours (york)"]


def test_copies_do_not_crowd_out_the_rest_and_one_that_a_passage_names_is_kept(folder):
    root = folder(
        {f"site{n}/hours.txt": "The shop shuts at 5." for n in range(120)}
        | {"staff.txt": "Ana has a shop at site97."}
    )
    assert sorted(titles(root, "When does Ana's shop shut?")) == ["hours (site0)", "hours (site97)", "staff"]


def test_no_passage_is_set_aside_for_being_like_another():
    assert titles(INPUTS / "documents/pumps.md", "Which pump was launched after the Falcon?") == [
        "Falcon",
        "Heron",
        "Osprey",
    ]


@pytest.mark.parametrize(
    ("text", "question"),
    [
        ("IT is on the third floor.", "Where is IT?"),
        ("Ana runs IT.", "Who runs IT?"),
        ("Will sits upstairs.", "Who is Will?"),
        ("Will sits upstairs.", "who is will"),
        ("The WHO is in Geneva.", "What is WHO?"),
        ("İzmir is a port.", "Where is Izmir?"),
        ("Izmir is a port.", "Where is İZMİR?"),
        ("The boat\xadhouse is red.", "Where is the boathouse?"),
        ("公司的总部在上海。", "总部在哪里?"),
        ("本社は大阪にあります。", "本社はどこですか?"),
        ("สำนักงานใหญ่อยู่ที่เชียงใหม่", "สำนักงานใหญ่อยู่ที่ไหน"),
        ("मुख्यालय दिल्ली में है।", "मुख्यालय कहाँ है?"),
    ],
)
def test_a_search_finds_small_names_and_any_script(text, question):
    filler = [f"Hall {n} runs late, and it will shut." for n in range(60)]
    assert Collection.from_texts([*filler, text]).search(question, 1)[0].sentences == (text,)
