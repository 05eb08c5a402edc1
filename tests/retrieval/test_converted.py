"""PDF and Word."""

import sys

import pytest

from amgn import Collection
from amgn.errors import UserError
from bench.quality.tables import save_word
from tests.retrieval.pdf import pdf
from tests.samples import INPUTS


def run(text, marks=""):
    return f'<w:r><w:rPr>{marks}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def texts(name):
    return [passage.text for passage in Collection.read(INPUTS / "converted" / name)]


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


def test_word_gives_its_headings_and_only_the_text_that_it_shows(tmp_path):
    styles = """<w:style w:type="character" w:styleId="Secret"><w:rPr><w:vanish/></w:rPr></w:style>
        <w:style w:type="paragraph" w:styleId="Aside"><w:basedOn w:val="Secret"/></w:style>"""
    runs = [run("2 * 3 &lt;big&gt;"), run(" a", "<w:dstrike/>"), run(" b", '<w:rStyle w:val="Secret"/>')]
    runs += [f"<w:fldSimple>{run(' cells')}</w:fldSimple>", run(" in Malmö.", '<w:strike w:val="0"/>')]
    paragraph = '<w:p><w:pPr><w:pStyle w:val="{}"/></w:pPr>{}</w:p>'.format
    body = (
        paragraph("Heading1", run("Falcon"))
        + paragraph("Normal", "".join(runs))
        + paragraph("Aside", run("c"))
    )
    save_word(tmp_path / "guide.docx", body, styles)
    assert places(tmp_path) == [(None, None, "Falcon", "2 * 3 <big> cells in Malmö.")]
    assert texts("revisions.docx") == [
        *("The fee is 750 euros.", "The offer is 80,000 euros.", "Delivery is in May."),
        *("The meeting is on Tuesday.", "The tank holds 10^3 litres."),
    ]


def test_a_pdf_gives_only_the_text_that_it_shows(folder):
    def line(height, text, style="", left=50):
        return f"q {style} BT /F 10 Tf {left} {height} Td ({text}) Tj ET Q"

    page = [
        *(
            line(700, "The fee is"),
            line(700, "40", left=97),
            "96 703 13 0.5 re f",
            line(700, "55.", left=111),
        ),
        *(line(650, "Underlined."), "50 648 60 0.5 re f"),
        *(line(600, "White.", "1 g"), line(550, "Inkless.", "3 Tr"), line(500, "Outside.", left=900)),
        *("40 440 200 30 re f", line(450, "White on black.", "1 g")),
    ]
    found = places(folder({"a.pdf": pdf("\n".join(page))}))
    assert [text for *_, text in found] == ["The fee is 55.", "Underlined.", "White on black."]


def test_a_pdfs_table_keeps_empty_and_wrapped_cells_in_their_columns(folder):
    cells = [
        (50, 700, "Item"),
        (150, 700, "Note"),
        (300, 700, "Town"),
        (50, 680, "Pump"),
        (150, 680, "Heavy and"),
    ]
    cells += [(150, 668, "red"), (300, 680, "Brno"), (50, 650, "Valve"), (300, 650, "Graz")]
    page = "\n".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET" for x, y, text in cells)
    assert [found[3:] for found in places(folder({"a.pdf": pdf(page)}))] == [
        ("Pump \u2013 Note: Heavy and red.", "Pump \u2013 Town: Brno."),
        ("Valve \u2013 Town: Graz.",),
    ]


def test_a_pdfs_table_goes_on_past_a_running_foot(folder):
    def page(*rows):
        cells = [
            (50 + 100 * n, 700 - 20 * at, text)
            for at, row in enumerate(rows)
            for n, text in enumerate(row.split())
        ]
        cells += [(50, 80, "Prices."), (50, 40, "Report"), (500, 40, "Draft")]
        return "\n".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET" for x, y, text in cells)

    found = places(folder({"a.pdf": pdf(page("Item Price Town", "Pump 40 Brno"), page("Valve 15 Graz"))}))
    assert (2, None, "a (Item)", "Valve \u2013 Price: 15.", "Valve \u2013 Town: Graz.") in found
    assert (1, None, "a", "Report Draft") in found


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("hyph.pdf", ["Brandt-Reyes", "Wolverhampton", "10-14 days"]),
        ("sup.pdf", ["10^6 cycles"]),
        ("sup.docx", ["10^6 cycles"]),
        *(
            (name, ["2*3*4 metres", "__init__.py", "<name>", "# 4 is", "AT&amp;T"])
            for name in ("signs.pdf", "signs.docx")
        ),
        ("table_long.pdf", ["Part37 \u2013 Price: 137."]),
        ("tables.docx", ["Valve \u2013 Stock: 7.", "Name: Irene Vasko."]),
    ],
)
def test_signs_hyphens_and_cells_are_kept(name, wanted):
    assert [text for text in wanted if text in " ".join(texts(name))] == wanted


def test_ligatures_are_kept(folder):
    """256 and 257, in octal, are Helvetica's glyphs for fi and fl."""
    (passage,) = Collection.read(folder({"a.pdf": pdf([(11, r"The \256le lies \257at.")])}))
    assert passage.text == "The file lies flat."


def test_a_papers_ligatures_are_kept(real_data):
    words = " ".join(p.text for p in Collection.read(real_data / "faults/converted/ligatures.pdf")).split()
    assert words.count("file") > 20 and "le" not in words


def test_a_scanned_page_and_a_cut_file_are_named():
    with pytest.warns(UserWarning, match=r"mixed_scan\.pdf, page 2 \(a scan"):
        assert len(texts("mixed_scan.pdf")) == 2
    with pytest.raises(UserError, match="damaged or cut off"):
        texts("cut.pdf")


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
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    monkeypatch.delitem(sys.modules, "amgn.retrieval.documents.pdf", raising=False)
    with pytest.warns(UserWarning, match=r"a\.pdf \(.*pip install pypdfium2"):
        assert len(Collection.read(folder({"a.pdf": pdf([(11, "A.")]), "b.txt": "B."}))) == 1
