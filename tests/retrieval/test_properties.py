"""What holds of any document."""

import csv
import io
import json
import re
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn import Collection
from amgn.errors import UserError
from amgn.retrieval.documents.formats import FORMATS
from amgn.retrieval.passages import PASSAGE_CHARS
from tests import samples

# Each "@" becomes a word of its own, which must be found. "hidden" must not be.
_inline = st.recursive(
    st.sampled_from(
        [
            "@",
            "@ @.",
            "`@`",
            "[@](hidden)",
            "<!-- hidden -->@",
            "@<br>@",
            "@<script>hidden</script>",
            "@ " * 120 + "@",
        ]
    ),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["**{}**", "<b>{}</b>", "{} <i hidden>hidden</i>", "{}, @"]),
        inner,
    ),
    max_leaves=3,
).map("@ {}".format)
_rows = st.lists(st.lists(_inline, min_size=1, max_size=3), min_size=1, max_size=3)


def _pipe_table(rows):
    lines = ["|" + "|".join(re.sub(r"\(hidden\)|<.*>", " ", cell) for cell in row) + "|" for row in rows]
    return "\n".join([lines[0], "|-" * len(rows[0]) + "|", *lines[1:]])


def _html_table(rows, first):
    cells = ("".join(f"<{tag}>@" for _ in row) for tag, row in zip([first, "td", "td"], rows, strict=False))
    return "<table><tr>" + "<tr>".join(cells) + "</table>"


def _within(opening, indent, blocks):
    return opening + "\n\n".join(["@", *blocks]).replace("\n", f"\n{indent}")


_markdown = st.recursive(
    st.one_of(
        _inline,
        st.builds("{} {}".format, st.sampled_from(["#", "##", "####"]), _inline),
        st.sampled_from(
            ["```hidden\n@\n@\n```", "<style>\nhidden\n</style>", "<div>@</div><p>@<h3>@</h3>", "***"]
        ),
        _rows.map(_pipe_table),
        st.builds(_html_table, _rows, st.sampled_from(["th", "td"])),
    ),
    lambda inner: st.builds(
        lambda marks, blocks: _within(*marks, blocks),
        st.sampled_from([("- ", "  "), ("1. ", "   "), ("> ", "> "), ("", "")]),
        st.lists(inner, max_size=4),
    ),
    max_leaves=12,
)
_TAGS = [
    "div",
    "p",
    "h1",
    "h3",
    "ul",
    "ol",
    "li",
    "table",
    "tr",
    "td",
    "th",
    "pre",
    "blockquote",
    "dl",
    "dd",
    "nav",
]
_html = st.lists(
    st.sampled_from(
        [
            *(f"<{tag}>@" for tag in _TAGS),
            *(f"</{tag}> @" for tag in _TAGS),
            "<td rowspan=2 colspan=2>@",
            "<br>@",
            *("<script>hidden</script>", "<!-- hidden -->", "\n"),
        ]
    ),
    max_size=40,
).map("".join)
_text = st.lists(st.sampled_from(["@ ", "@. " * 150, "\n", "\n\n", "\n===\n", "\n---\n"]), max_size=12).map(
    "".join
)
_cells = st.sampled_from(["@", "", "@, @", '"@"', "@\n@", "@ " * 200])


def _write_csv(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


_csv = st.builds(
    _write_csv, st.lists(st.lists(_cells | st.just("title"), max_size=4), max_size=5), st.sampled_from(",;\t")
)
_values = st.recursive(
    st.sampled_from(["@", "@ " * 200]),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.dictionaries(st.sampled_from(["title", "text", "@", "@ @"]), inner, min_size=1, max_size=3)
    ),
    max_leaves=6,
)
_jsonl = st.lists(_values, max_size=4).map(lambda records: "\n".join(map(json.dumps, records)))
DOCUMENTS = {".md": _markdown, ".html": _html, ".txt": _text, ".csv": _csv, ".jsonl": _jsonl}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("documents")


@pytest.mark.parametrize("suffix", DOCUMENTS)
@settings(max_examples=60)
@given(data=st.data())
def test_every_visible_word_is_in_some_passage_and_no_other_is(root, suffix, data):
    numbers, last = count(), '"@"' if suffix == ".jsonl" else "@"
    text = re.sub("@", lambda _: f"w{next(numbers)}x", f"{data.draw(DOCUMENTS[suffix])}\n\n{last}\n")
    (root / f"a{suffix}").write_text(text)
    passages = list(Collection.read(root / f"a{suffix}"))
    found = set(re.findall(r"\w+", " ".join(f"{p.title} {p.text}" for p in passages)))
    words = {word for word in found - {"a", "title", "text"} if not word.isdigit()}
    assert words == set(re.findall(r"w\d+x", text))
    assert all(len(p.text) <= PASSAGE_CHARS or p.stands_alone for p in passages)
    assert all(1 <= p.line <= text.count("\n") for p in passages)


@given(parts=st.lists(st.tuples(samples.messy_text, st.integers(1, 150)), max_size=4))
def test_long_paragraphs_are_split_and_nothing_is_lost(root, parts):
    text = " ".join(f"{n}. {piece}" for piece, times in [("Start", 1), *parts] for n in range(times))
    (root / "a.jsonl").write_text(json.dumps(text))
    pieces = [passage.text for passage in Collection.read(root / "a.jsonl")]
    assert all(0 < len(piece) <= PASSAGE_CHARS for piece in pieces)
    assert set(" ".join(pieces).split()) == set(text.split())


FRAGMENTS = [
    *(bytes([byte]) for byte in b"\0\1\n\r\t \"'#&*,-.:;<>[\\]^_`{|}~=1a\xa0\xe9\xff"),
    *(
        b"\xff\xfe",
        b"\xef\xbb\xbf",
        b"\xed\xa0\x80",
        b"\\ud800",
        b"&#",
        b"<!--",
        b"-->",
        b"---\n",
        b"```",
        b"\n|-|\n",
    ),
    *(
        b"<table>",
        b"<td rowspan=9>",
        b"<th>",
        b"</td>",
        b"<h1>",
        b"<ol>",
        b"<li>",
        b"<script>",
        b"<pre>",
        b"title",
    ),
]


@settings(max_examples=200)
@given(
    suffix=st.sampled_from(list(FORMATS)),
    content=st.binary(max_size=40) | st.lists(st.sampled_from(FRAGMENTS), max_size=30).map(b"".join),
)
def test_any_bytes_give_paragraphs_or_one_line_of_error(root, suffix, content):
    (root / f"a{suffix}").write_bytes(content)
    try:
        example = Collection.read(root / f"a{suffix}").example("Which a?")
    except UserError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert example.readable() and all(p.layout()[0].encode() for p in example.paragraphs)
