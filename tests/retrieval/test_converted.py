"""PDF and Word."""

import asyncio
import io
import sys
import zipfile

import pytest

from amgn import Collection
from amgn.errors import UserError
from tests.retrieval.pdf import pdf

_XML = "http://schemas.openxmlformats.org"


def word(*paragraphs):
    """From (style, text) pairs."""
    body = "".join(
        f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'
        for style, text in paragraphs
    )
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("[Content_Types].xml", f'<Types xmlns="{_XML}/package/2006/content-types"/>')
        archive.writestr(
            "word/document.xml",
            f'<w:document xmlns:w="{_XML}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>',
        )
    return content.getvalue()


def places(root):
    return [(p.page, p.line, p.title, *p.sentences) for p in Collection.read(root).everything()]


def test_a_pdf_gives_pages_and_its_headings_reach_over_them(folder):
    first = [f"Model {n} lifts water from wells of up to {n}0 metres." for n in range(1, 7)]
    pages = [(22, "Falcon"), *((11, line) for line in first)], [], [(11, "It has a warranty of five years.")]
    *opening, last = places(folder({"guide.pdf": pdf(*pages)}))
    assert [(*found[:3], text) for found in opening for text in found[3:]] == [
        (1, None, "Falcon", t) for t in first
    ]
    assert last == (3, None, "Falcon", "It has a warranty of five years.")


def test_text_that_every_page_repeats_is_kept(folder):
    pages = ([(22, f"Pump {name}"), (11, "It has a warranty of five years.")] for name in "ABCDEF")
    found = places(folder({"guide.pdf": pdf(*pages)}))
    assert [page for page, *texts in found if "five years" in texts[-1]] == [1, 2, 3, 4, 5, 6]


def test_word_gives_its_headings_and_its_text_as_it_is_even_within_an_event_loop(folder):
    root = folder(
        {"guide.docx": word(("Heading1", "Falcon"), ("Normal", "It needs 2 * 3 &lt;big&gt; cells in Malmö."))}
    )

    async def in_a_notebook():
        return places(root)

    assert asyncio.run(in_a_notebook()) == [(None, None, "Falcon", "It needs 2 * 3 <big> cells in Malmö.")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", b"%PDF-1.4", "it is damaged"),
        ("a.docx", b"x", "it is damaged"),
        ("a.pdf", pdf([]), "needs OCR"),
    ],
    ids=["pdf", "word", "scan"],
)
def test_a_bad_one_is_named(load, name, content, cause):
    with pytest.raises(UserError, match=cause):
        load(content, name)


def test_without_the_extra_the_message_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "xberg", None)
    with pytest.warns(UserWarning, match=r"a\.pdf \(.*pip install xberg"):
        assert len(Collection.read(folder({"a.pdf": pdf([(11, "A.")]), "b.txt": "B."}))) == 1
