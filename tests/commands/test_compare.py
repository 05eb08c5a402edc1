import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn.data import bootstrap


@pytest.fixture
def compare(amgn_command, tmp_path):
    """400 questions. A has the even ones right, and B has those and every fourth of the bridge ones too."""
    gold = [
        {
            "_id": str(i),
            "answer": "x",
            "supporting_facts": [["T", 0]],
            "type": ("bridge", "[b]other")[i >= 200],
        }
        for i in range(400)
    ]
    (tmp_path / "gold").write_text(json.dumps(gold))
    for name, right in {
        "a": lambda i: i % 2 == 0,
        "b": lambda i: i % 2 == 0 or (i < 200 and i % 4 == 1),
    }.items():
        answers = {str(i): "x" if right(i) else "y" for i in range(400)}
        (tmp_path / name).write_text(
            json.dumps({"answer": answers, "sp": {id: [["T", 0]] for id in answers}})
        )
    return lambda *more, **options: amgn_command(
        "compare", tmp_path / "a", tmp_path / "b", tmp_path / "gold", *more, **options
    )


def test_differences_are_paired_and_split_by_type(compare):
    found = json.loads(compare("--json").stdout)
    # The normal approximation for 50 wins in 400. Unpaired, the interval would be twice as wide.
    half = 1.96 * (0.125 * 0.875 / 400) ** 0.5
    expected = {"a": 0.5, "b": 0.625, "difference": 0.125, "low": 0.125 - half, "high": 0.125 + half}
    assert found["f1"] == pytest.approx(expected, abs=0.004)
    assert found["by_type"]["bridge"]["joint_em"]["difference"] == 0.25
    assert found["by_type"]["[b]other"]["f1"] == {"a": 0.5, "b": 0.5, "difference": 0, "low": 0, "high": 0}
    table = compare().stdout
    assert "+12.50" in table and "[b]other (200)" in table


def test_each_file_is_checked(compare, tmp_path):
    (tmp_path / "b").write_text(json.dumps({"answer": {"0": "x"}, "sp": {"0": []}}))
    assert f"399 of 400 questions lack a prediction in {tmp_path / 'b'}" in compare().stderr
    (tmp_path / "b").write_text(json.dumps({"answer": {"other": "x"}, "sp": {}}))
    compare(fails=f"no id in {tmp_path / 'b'}")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(0, 100)), max_size=12))
def test_an_interval_lies_within_the_values_of_the_questions_that_have_the_figure(rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bootstrap, "RESAMPLES", 200)
        found = bootstrap.intervals(rows)
    assert found.keys() == set().union(*rows)
    for key, (mean, low, high) in found.items():
        values = [row[key] for row in rows if key in row]
        assert mean == pytest.approx(sum(values) / len(values))
        assert min(values) <= low <= mean <= high <= max(values)


def test_runs_folders_of_runs_and_patterns_stand_for_their_predictions(compare, amgn_command, tmp_path):
    for run, file in {"one/seed-0": "a", "one/seed-1": "a", "two/seed-0": "a", "two/seed-1": "b"}.items():
        (tmp_path / run).mkdir(parents=True)
        shutil.copy(tmp_path / file, tmp_path / run / "dev_predictions.json")

    def f1(a, b):
        said = amgn_command("compare", tmp_path / a, tmp_path / b, tmp_path / "gold", "--json")
        return json.loads(said.stdout)["f1"]

    assert f1("one/seed-0", "two/seed-1") == json.loads(compare("--json").stdout)["f1"]
    seeds = f1("one", "two")
    assert seeds == f1("one/*", "two/seed-?") and seeds["difference"] == 0.0625
    assert seeds["low"] < 0  # Its two seeds disagree, though the questions alone would tell the sides apart.
    amgn_command(
        "compare", tmp_path / "one", tmp_path, tmp_path / "gold", fails="holds no dev_predictions.json"
    )


@pytest.mark.parametrize("between_seeds", [0, 0.05, 0.5])
def test_intervals_over_three_seeds_hold_the_true_difference_about_as_often_as_they_say(
    between_seeds, monkeypatch
):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 1_000)
    random, trials, questions = np.random.default_rng(0), 600, 60  # Each trial is one figure.

    def side():
        parts = (1, questions, trials), (3, questions, trials), (3, 1, trials)
        values = sum(
            random.normal(0, size, shape)
            for size, shape in zip((0.3, 0.3, between_seeds), parts, strict=True)
        )
        return [[dict(enumerate(row)) for row in run] for run in values.tolist()]

    found = bootstrap.differences(side(), side()).values()
    assert 0.92 < sum(low < 0 < high for _, low, high in found) / trials < 0.98
