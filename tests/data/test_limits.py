"""Any bytes give records or one line of error, within the stated limits."""

import gzip
import io
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn.data import files
from amgn.data.cells import parse_cell
from amgn.data.files import read
from amgn.data.records import parse_labelled
from amgn.data.submission import Submission
from amgn.errors import UserError, exit_on_user_error
from amgn.utils import json_text
from tests import samples
from tests.data.test_layouts import LAYOUTS, SAVERS, SQUAD

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**20), 10**20)
    | st.floats(-1e300, 1e300)
    | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4),
    max_leaves=12,
)


def outcomes(path, capsys):
    """Each reader's result, or None once it is known to have ended with one printable line."""
    found = []
    for reader in (lambda: list(read(path, parse_labelled)), lambda: Submission.load(path)):
        try:
            with exit_on_user_error():
                found.append(reader())
        except SystemExit:
            line = capsys.readouterr().err.removesuffix("\n")
            assert line.startswith("error: ") and line.isprintable() and len(line) < 10_000
            found.append(None)
    return found


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    path, found = tmp_path_factory.mktemp("seeds") / "seed", [json.dumps(SQUAD).encode()]
    for record in (samples.records()[0], *LAYOUTS.values()):
        for saver in SAVERS.values():
            saver([record], path)
            found.append(path.read_bytes())
    return [*found, gzip.compress(found[1], mtime=0), b'{"answer": {"a": "b"}, "sp": {"a": [["T", 0]]}}']


@settings(max_examples=200)
@given(data=st.data())
def test_any_damage_to_a_file_gives_a_result_or_one_line(seeds, tmp_path, capsys, data):
    content = data.draw(st.sampled_from(seeds))
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.sampled_from([start, start + 1, start + 20, len(content)]))
    (tmp_path / "data").write_bytes(content[:start] + data.draw(st.binary(max_size=8)) + content[end:])
    examples, _ = outcomes(tmp_path / "data", capsys)
    assert all(example.readable() and example.question for example in examples or ())


@settings(max_examples=200)
@given(data=st.data(), value=values)
def test_any_value_anywhere_in_any_layout_gives_a_result_or_one_line(tmp_path, capsys, data, value):
    record = parent = json.loads(json.dumps(data.draw(st.sampled_from([SQUAD, *LAYOUTS.values()]))))
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (parent[key] and isinstance(parent[key], dict | list) and data.draw(st.integers(0, 4))):
            break
        parent = parent[key]
    parent[key] = value
    (tmp_path / "data").write_text(json.dumps(record))
    examples, _ = outcomes(tmp_path / "data", capsys)
    assert all(isinstance(example.labels.answer, str) for example in examples or ())


@given(items=st.lists(st.fixed_dictionaries({"a": values})), chunk=st.integers(1, 40), array=st.booleans())
def test_streaming_agrees_with_the_standard_parser_wherever_a_chunk_ends(items, chunk, array):
    text = json.dumps(items, indent=1) if array else "\n".join(map(json.dumps, items))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_CHUNK", chunk)
        assert [value for value, _ in json_text.json_values(io.StringIO(text), 10**6)] == items


@given(st.lists(values))
def test_a_cell_gives_back_what_python_printed(value):
    assert parse_cell(repr(value)) == value


def test_json_cut_anywhere_is_called_cut_off(tmp_path):
    text = json.dumps([{"a": [1.5e-7, True, None, "é🙂\n"], "b": {"c": -12}}] * 2)
    for end in range(1, len(text)):
        (tmp_path / "data").write_text(text[:end])
        with pytest.raises(UserError, match="truncated download"):
            list(read(tmp_path / "data", lambda *_: None))


@pytest.mark.parametrize("form", ["record", "cell", "predictions"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[" * 40_000 + "]" * 40_000, "limit of 100 levels"),
        ('{"a":' * 101 + "1" + "}" * 101, "limit of 100 levels"),
        ("9" * 4301, "limit of 100 characters"),
        ("0." + "1" * 200, "limit of 100 characters"),
        ("1e999999999999999999999", "limit of 1e308"),
    ],
    ids=["arrays", "objects", "integer", "fraction", "exponent"],
)
def test_nesting_and_numbers_are_limited(tmp_path, form, value, cause):
    context = f'[["T", {value}]]'
    path = tmp_path / "data"
    path.write_text(f'{{"question": "q", "context": {json.dumps(context) if form == "cell" else context}}}')
    with pytest.raises(UserError, match=cause):
        Submission.load(path) if form == "predictions" else list(read(path, parse_labelled))


def test_the_limits_themselves_are_allowed():
    assert json_text.loads("[" * 100 + "9" * 100 + "]" * 100)


@pytest.mark.parametrize("saver", ["lines", "csv", "json columns"])
def test_what_unpacks_out_of_proportion_is_refused(tmp_path, monkeypatch, saver):
    monkeypatch.setattr(files, "MAX_UNPACKED", 200_000)
    path = tmp_path / "data"
    SAVERS[saver]([{"question": "q", "passage": "a" * 1_000_000}], path)
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(UserError, match="unpacks past the limit of 200,000"):
        list(read(path, parse_labelled))


def test_a_pipe_is_refused_and_not_waited_for(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    assert outcomes(tmp_path / "pipe", capsys) == [None, None]
