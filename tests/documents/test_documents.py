import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amgn import Collection
from amgn.documents import passages
from amgn.errors import UserError
from tests import samples

MARKDOWN = """\
---
title: "Marie Curie"
tags: [physics]
---
She won **two** [Nobel Prizes](https://example.invalid/prize). Her lab
was in <b>Paris</b> &amp; cold.

## Early life
- Born in Warsaw
- Left in 1891
  - By train

<!-- private -->

## Radium
Radium glows.

| Element | Year |
| --- | --- |
| Polonium | 1898 |

```
# not a heading
```
"""


@pytest.fixture
def load(tmp_path):
    def load(content, name="notes.md"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        paragraphs = (passage.paragraph() for passage in Collection.read(tmp_path / name).passages)
        return [(p.title, p.line, *p.sentences) for p in paragraphs]

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_markdown_becomes_what_a_reader_sees(load, encoding, newline):
    assert load(MARKDOWN.replace("\n", newline).encode(encoding)) == [
        ("Marie Curie", 5, "She won two Nobel Prizes.", "Her lab was in Paris & cold."),
        ("Marie Curie (Early life)", 9, "Born in Warsaw", "Left in 1891", "By train"),
        ("Radium (Marie Curie)", 16, "Radium glows."),
        ("Marie Curie (Radium)", 18, "Element: Polonium; Year: 1898"),
        ("Marie Curie (Radium)", 22, "# not a heading"),
    ]


def test_plain_text_is_titled_by_its_file_whether_wrapped_or_not(load):
    assert load("Me\u0301lnik is a\ntown. *So*.\n \n\x1b[32mNext\x1b[0m.", "czech_towns.txt") == [
        ("czech towns", 1, "Mélnik is a town.", "*So*."),
        ("czech towns", 4, "Next."),
    ]
    long = "Long" + " word" * 50
    assert load(f"Heading\n{long}\n", "a.txt") == [("a", 1, "Heading"), ("a", 2, long)]


@given(parts=st.lists(st.tuples(samples.messy_text, st.integers(1, 150)), max_size=4))
def test_long_paragraphs_are_split_and_nothing_is_lost(parts):
    text = " ".join(["Start.", *(piece * times for piece, times in parts)])
    pieces = [" ".join(piece) for piece in passages._short_enough(passages.Block((text,), 1))]
    assert all(0 < len(piece) <= passages.PASSAGE_CHARS for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())


def test_folders_give_their_documents_once(tmp_path):
    for name in ("b.MD", "sub/a.txt", ".git/c.txt", "._b.md", "photo.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"In {name}.")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.txt")
    collection = Collection.read([tmp_path, tmp_path / "b.MD"])
    assert [p.text for p in collection.passages] == ["In b.MD.", "In sub/a.txt."] and collection.skipped == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"caf\xe9 au lait", "Save it as UTF-8"),
        ("a.txt", b"abcd\0\1\2", "not a text file"),
        ("a.pdf", b"%PDF-1.4", "Convert it"),
        ("a.md", b"# Only a heading\n\n\xe2\x80\x8b", "hold no text"),
        ("a.txt", b"x" * 2001, "over the limit"),
        ("a.txt", b"a\n\nb\n\nc", "limit of 2 paragraphs"),
    ],
)
def test_a_bad_document_is_named(load, monkeypatch, name, content, cause):
    monkeypatch.setattr(passages, "MAX_BYTES", 2000)
    monkeypatch.setattr(passages, "MAX_PASSAGES", 2)
    with pytest.raises(UserError, match=cause):
        load(content, name)


def test_search_keeps_fifty_and_follows_a_title_that_shares_no_word_with_the_question(tmp_path):
    filler = "".join(f"# Note {n}\n\nA museum has {n} rooms.\n\n" for n in range(200))
    (tmp_path / "a.md").write_text(
        f"{filler}# Louvre\n\nA museum in Paris.\n\n# Paris (city)\n\nOn the Seine.\n\n?"
    )
    collection = Collection.read(tmp_path)
    titles = [
        paragraph.title for paragraph in collection.example("Which river is by the Louvre museum?").paragraphs
    ]
    assert (len(titles), titles[0], titles[-1]) == (51, "Louvre", "Paris (city)")
    assert len(collection.search("Is it the?")) == len(collection.search("zzz")) == 50
