"""Tables and lists: each cell and item is read with what names it, and apart from its neighbours."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amgn import Collection
from tests.samples import INPUTS

DASH = "\u2013"


def rows(path):
    return [passage.body.replace(DASH, "-").split("\n") for passage in Collection.read(path)]


@pytest.fixture
def read(folder):
    return lambda text, name="a.html": rows(folder({name: text}) / name)


@given(spans=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=20))
def test_a_spanned_cell_reaches_every_row_and_column_that_it_covers(tmp_path_factory, spans):
    size, grid, html, cells = 4, {}, "<table><tr><th>Key<th>C0<th>C1<th>C2<th>C3", iter(spans * 16)
    for row in range(size):
        html += f"<tr><td>R{row}"
        for column in (c for c in range(size) if (row, c) not in grid):
            wide, high = next(cells)
            wide = next((n for n in range(wide) if column + n == size or (row, column + n) in grid), wide)
            grid |= {(row + r, column + c): f"v{row}{column}" for r in range(high) for c in range(wide)}
            html += f"<td colspan={wide} rowspan={high}>v{row}{column}"
    path = tmp_path_factory.mktemp("spans") / "a.html"
    path.write_text(f"{html}</table>")
    assert rows(path) == [[f"R{r} - C{c}: {grid[r, c]}." for c in range(size)] for r in range(size)]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("Level|Pay|Bonus;Senior|90|5", [["Senior - Pay: 90.", "Senior - Bonus: 5."]]),
        ("|2023|2024;North|4|5", [["North - 2023: 4.", "North - 2024: 5."]]),
        ("Pump|40|Brno;Valve|15|Linz", [["Pump; 40; Brno."], ["Valve; 15; Linz."]]),
        ("Name|Ida;Born|1971", [["Name: Ida."], ["Born: 1971."]]),
        ("A|B|C;x|1|2;A|B|C;y|3|4", [["x - B: 1.", "x - C: 2."], ["y - B: 3.", "y - C: 4."]]),
    ],
    ids=["header", "corner", "no header", "form", "repeated header"],
)
def test_a_table_that_marks_no_header(read, table, expected):
    assert (
        read("<table><tr><td>" + table.replace("|", "<td>").replace(";", "<tr><td>") + "</table>") == expected
    )


def test_a_first_row_of_data_is_not_taken_into_a_header_that_spans(read):
    assert read("<table><tr><th>Id<th colspan=2>Name<tr><td>a<td>Ida<td>Brandt</table>") == [
        ["a - Name: Ida.", "a - Name: Brandt."]
    ]
    assert read("name,,city\nAna,Lee,Lyon\nTom,Ray,Graz", "a.csv")[0] == ["Lee", "Ana - city: Lyon."]


def test_a_spreadsheets_header_of_two_rows():
    assert rows(INPUTS / "tables/two_row_header.csv")[0][1] == "Pump - Values price: 40."


def test_an_item_that_says_something_is_read_alone_after_what_introduces_it(read):
    text = "It has:\n\n- flour\n- eggs\n\nLimits:\n\n- Pool\n  - idle: 20\n  - most: 100\n- none"
    assert read(text, "a.md") == [
        ["It has:", "flour", "eggs"],
        ["Limits:", "Pool", "idle: 20"],
        ["Limits:", "Pool", "most: 100"],
        ["Limits:", "none"],
    ]
    assert read("<dl><dt>a<dd>One.<dt>b<dd>Two.</dl>") == [["a", "One."], ["b", "Two."]]


def test_code_stays_with_its_introduction_and_a_table_of_contents_is_not_read(load):
    text = (
        "- [A](#a)\n- [B](#b)\n- [C](#c)\n\n## 2.5 Chunk Size\n\nRun this.\n\n```\nmake\n```\n\nSee [A](#a)."
    )
    assert load(text) == [("Chunk Size (§2.5)", 7, "Run this.", "make"), ("Chunk Size (§2.5)", 13, "See A.")]


def test_only_a_sections_number_moves_and_bare_headings_share_a_passage(load):
    found = load("# 1 Scope\nA.\n# 24 Hour Desk\nB.\n# 2 Terms\n## One\n## Two\n## Three")
    assert [(title, *text) for title, _, *text in found] == [
        ("Scope (§1)", "A."),
        ("24 Hour Desk", "B."),
        ("Terms (§2)", "One", "Two", "Three"),
    ]
