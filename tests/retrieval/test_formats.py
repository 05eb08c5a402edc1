"""What each format's reader makes of a file."""

import pytest

from amgn.errors import UserError
from amgn.retrieval.documents import limits
from amgn.retrieval.documents.blocks import MAX_DEPTH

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
def said(load):
    return lambda *document: [sentence for _, _, *sentences in load(*document) for sentence in sentences]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_markdown_becomes_what_a_reader_sees(load, encoding, newline):
    assert load(MARKDOWN.replace("\n", newline).encode(encoding)) == [
        ("Marie Curie", 1, "tags: [physics]"),
        ("Marie Curie", 5, "She won two Nobel Prizes.", "Her lab was in Paris & cold."),
        ("Marie Curie (Early life)", 9, "Born in Warsaw", "Left in 1891", "By train"),
        ("Radium (Marie Curie)", 16, "Radium glows."),
        ("Marie Curie: Radium: Element", 20, "Polonium \u2013 Year: 1898."),
        ("Marie Curie (Radium)", 23, "# not a heading"),
    ]


def test_every_heading_above_a_passage_is_in_its_title(load):
    text = (
        "# Guide\n## Osprey\n### Battery\n#### Life\nNine hours.\n## Titan (moon)\n### Air\nTitan has smog."
    )
    assert [title for title, *_ in load(text)] == ["Guide: Osprey: Battery: Life", "Titan (moon, Guide, Air)"]
    assert load("# Changelog\n## v4.1\nAdds sync.")[0][0] == "Changelog: v4.1"
    assert load("# `R&amp;D`\nText.")[0][0] == "R&amp;D"


def test_a_heading_with_nothing_under_it_or_too_long_for_a_title_is_a_passage(load):
    long = "Long " * 30 + "ending"
    assert load(f"# News\n## The mill closed\n## {long}\nText.") == [
        ("News", 2, "The mill closed"),
        ("News", 3, long),
        (f"News ({long[:99]})", 4, "Text."),
    ]


def test_a_heading_in_a_quote_ends_with_it(load):
    assert load("## Pumps\n> # Note\n> Hot.\n\nHeavy.") == [
        ("Pumps (Note)", 3, "Hot."),
        ("Pumps", 5, "Heavy."),
    ]


@pytest.mark.parametrize(
    "nested",
    [
        "".join(f"{'  ' * n}- w{n}\n" for n in range(60)),
        "".join(f"{'>' * (n + 1)} # w{n}\n" for n in range(60)),
        "".join(f"<div>w{n}" for n in range(60)) + "</div>" * 60,
        "".join(f"<table><tr><td>w{n}" for n in range(60)) + "</table>" * 60,
        "".join(f"*w{n} **" for n in range(60)).replace("**", "_") + "x" + "_ y*" * 60,
    ],
    ids=["list", "quote", "div", "table", "emphasis"],
)
def test_nesting_loses_nothing(load, nested):
    found = load(f"{nested}\n\n# Next\n\nThe end.")
    text = " ".join(str(part) for passage in found for part in passage)
    assert all(f"w{n}" in text for n in range(60)) and found[-1][::2] == ("Next", "The end.")


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("A\n\n<script>\nvar b;\n\nvar c;\n</script>\n\n<style>p {}</style>\n\nD", ["A", "D"]),
        ("A <script>b</script><style>c</style><span hidden>d</span> E", ["A E"]),
        ('<div style="display: none">\n\nA\n\n</div>\n\nB', ["B"]),
        ("Use the <script> or <title> tag.\n\nB", ["Use the <script> or <title> tag.", "B"]),
        ("<table><tr><td>12</td><td>34</td></tr></table>", ["12: 34."]),
        ("<ul><li>A</li><li>B</li></ul><p>C<br>D</p><div>E</div>F", ["A", "B", "C D", "E", "F"]),
        ("<details><summary>A</summary>\n\n**B**\n\n</details>", ["A", "B"]),
        ("Un<b>bro</b>ken 10<sup>3</sup> 5<sup>th</sup>", ["Unbroken 10^3 5th"]),
        ("|Towns|\n|-|\n|Leeds<br>York|", ["Towns: Leeds York."]),
        ("|A|B|\n|-|-|\n|1|2|3|4\n|5|", ["1 \u2013 B: 2.", "3", "4", "A: 5."]),
        ("A ~~b~~ <del>c</del><s>d</s><i style='text-decoration: line-through'>e</i>F", ["A F"]),
        ("From ~5~ to 10~20 or 30~40, in an <s> tag", ["From ~5~ to 10~20 or 30~40, in an <s> tag"]),
        ("<p style='opacity:0'>a</p><p style='opacity: 0.5'>B 10<sup>-3</sup></p>", ["B 10^-3"]),
        ("|A|B|\n|-|-|", ["A; B"]),
        ("1998. It opened\n1999. It shut", ["1998) It opened", "1999) It shut"]),
        ("A[^1] ![B](c.png)![D](e.png)\n\n[^1]: F", ["A B D", "F"]),
        ("---\nNote: A\n\nB c\n\n---\nD", ["Note: A", "B c", "D"]),
        (f"<p>A &#{'1' * 5000}; &#x41;</p>", ["A \ufffd A"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_markdown_and_its_html_give_their_visible_text(said, markdown, expected):
    assert said(markdown) == expected


def test_a_table_that_is_mostly_missing_cells_is_read_as_text(said):
    text = (
        "".join(f"|c{n}" for n in range(300))
        + "\n"
        + "|-" * 300
        + "\n"
        + "".join(f"r{n}\n" for n in range(300))
    )
    found = " ".join(said(text))
    assert "c299" in found and "r299" in found and len(found) < 1.1 * len(text)


def test_an_html_file_has_its_title_headings_and_spanned_cells(load):
    page = """<html><head><title>Depots</title><script>var a;</script></head><body>
    <h2>North</h2><svg><title>Icon</title></svg>
    <table><tr><th rowspan=2>Depot<th colspan=2>Staff
    <tr><th>2023<th>2024
    <tr><td rowspan=2>Leeds<td>4<td>5
    <tr><td>6<td>7</table></body></html>
    <p>After"""
    rows = [(f"Leeds \u2013 Staff 2023: {a}.", f"Leeds \u2013 Staff 2024: {b}.") for a, b in ((4, 5), (6, 7))]
    assert load(page, "a.html") == [
        *(("Depots: North: Depot", line, *row) for line, row in enumerate(rows, 5)),
        ("Depots (North)", 7, "After"),
    ]


def test_plain_text_is_titled_by_its_file_whether_wrapped_or_not(load):
    assert load("Me\u0301lnik is a\ntown. *So*.\n \n\x1b[32mNext\x1b[0m.", "czech_towns.txt") == [
        ("czech towns", 1, "Mélnik is a town.", "*So*."),
        ("czech towns", 4, "Next."),
    ]
    long = "Long" + " word" * 50
    assert load(f"Heading\n{long}\n", "a.txt") == [("a", 1, "Heading"), ("a", 2, long)]
    underlined = "Pumps\n=====\n\nLife\n----\nLong.\n\nHoses\n=====\n\nShort."
    assert load(underlined, "a.txt") == [("Pumps (Life)", 6, "Long."), ("Hoses", 11, "Short.")]


def test_a_comment_in_mdx_is_not_read(load):
    assert load("A {/* b\n\nc */}\n\nD", "a.mdx") == [("a", 1, "A"), ("a", 5, "D")]


def test_a_long_word_stays_whole(said):
    assert said(f"The key is {'ab12' * 100}. Keep it.") == [f"The key is {'ab12' * 100}.", "Keep it."]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("The café opens at 8 \u2013 it\u2019s £5.", "cp1252"),
        ("Pump £40", "cp1252"),
        ("The Musée Curie is in Paris.", "cp1252"),
        ("Москва является столицей России.", "cp1251"),
        ("東京は日本の首都です。", "cp932"),
    ],
)
def test_windows_text_opens(said, text, encoding):
    assert said(text.encode(encoding), "a.txt") == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_control_character_does_not_make_text_binary(said, encoding):
    assert said("The café\fis\vopen.\n\n\x1a".encode(encoding), "a.txt") == ["The café is open."]


def test_the_encoding_is_told_from_the_whole_file(said):
    assert said("Plain.\n\n" * 30_000 + "Malmö", "a.txt") == ["Plain.", "Malmö"]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_csv_gives_a_passage_for_each_row(load, delimiter):
    text = 'item,price,note\nPump,40.50,"Heavy\nand ""red"""\n,,\nValve,12,,extra\n'.replace(",", delimiter)
    assert load(text, "prices.csv") == [
        ("prices (item)", 2, "Pump \u2013 price: 40.50.", 'Pump \u2013 note: Heavy and "red".'),
        ("prices (item)", 5, "Valve \u2013 price: 12.", "extra"),
    ]


def test_a_csv_cell_may_be_long(said):
    assert said("id,text\n1," + "Some words. " * 12_000 + "The end.", "a.csv")[-1] == "The end."


def test_csv_as_spreadsheets_save_it(load):
    assert load("sep=;\nStock;\n\nitem;price\nPump;40,5\n", "a.csv") == [
        ("Stock (item)", 5, "Pump \u2013 price: 40,5.")
    ]
    assert load("id\ttitle\ttext\n7\tOslo\tIt is cold.\n", "a.tsv") == [
        ("Oslo", 2, "Oslo \u2013 id: 7.", "It is cold.")
    ]


@pytest.mark.parametrize("form", ["{}\n{}\n", "[{},\n{}]"])
def test_json_gives_a_passage_for_each_record(load, form):
    first = '{"title": "Norwick", "text": "It is in Malm\\u00f6.", "id": 1e999, "a": null, "b": NaN}'
    second = '{"name": "Ana", "pay": 40.50, "tags": ["a", true, Infinity], "home": {"city": "Lyon"}}'
    assert load(form.format(first, second), "staff.json") == [
        ("Norwick", 1, "It is in Malmö.", "id: 1e999"),
        (
            "staff (name)",
            2,
            *(f"Ana \u2013 {s}." for s in ("pay: 40.50", "tags: a, true, Infinity", "home: (city: Lyon)")),
        ),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"abcd\0\1\2", "a.txt: not a text file"),
        (
            "a.jsonl",
            '{"id": "1", "title": "A", "text": [["<a>B</a>"]], "charoffset": []}',
            "dump of whole articles",
        ),
        ("a.xlsx", b"PK", "Convert it"),
        ("a.md", b"<!-- -->\n\n\xe2\x80\x8b", "hold no text"),
        ("a.txt", b"x" * 100_001, "over the limit"),
        ("a.txt", b"a\n\nb\n\nc", "limit of 2 paragraphs"),
        ("a.md", "A\n\n" + "> " * MAX_DEPTH + "B", "line 3 is nested past the limit"),
        ("a.md", "".join(f"{'  ' * n}- A\n" for n in range(260)), "nested past the limit"),
        ("a.html", "<div>" * 10_000, "line 1 is nested past the limit"),
        ("a.jsonl", '{"a":' + "[" * 40_000 + "]" * 40_000 + "}", "nested past the limit"),
        ("a.jsonl", '{"a":' + "[" * 600 + "]" * 600 + "}", "nested past the limit"),
        ("a.jsonl", '{"a": 1}\n{"a": ', "record at line 2 is not valid JSON"),
        ("a.csv", 'a,b\n1,"2\n3,4\n', "row at line 2 is never closed"),
        ("a.md", "A\n\n<!-- B\n\nC", "never closed"),
        ("a.md", "A\n\n<script>\n\nC", "near line 3 is never closed"),
        ("a.md", "<div hidden>\n\nC", "never closed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_document_is_named(load, monkeypatch, name, content, cause):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    monkeypatch.setattr(limits, "MAX_PASSAGES", 2)
    with pytest.raises(UserError, match=cause):
        load(content, name)
