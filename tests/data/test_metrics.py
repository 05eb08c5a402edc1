import json

import pytest
from hypothesis import given
from typer.testing import CliRunner

from amgn.cli import app
from amgn.data import metrics
from amgn.data.example import Labels
from amgn.data.submission import Submission
from tests import samples


@pytest.mark.parametrize("name", ["extra_keys.json", "missing_ids.json"])
def test_the_official_scorers_figures(real_data, name):
    arguments = [
        "evaluate",
        str(real_data / "predictions" / name),
        str(real_data / "hotpot_dev_1000.json"),
        "--json",
    ]
    found = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert set(found.pop("by_type")) == {"bridge", "comparison"}
    official = json.loads((real_data / "predictions/official_scores.json").read_text())[name]
    assert found == pytest.approx(official, rel=0, abs=1e-9)


def test_a_worked_case():
    gold = {
        "partly": Labels("the red fox", (("A", 0), ("B", 1)), "bridge"),
        "missing": Labels("no", (("A", 0),), "comparison"),
    }
    submission = Submission(
        {"partly": "A Fox!", "extra": "x"}, {"partly": (("A", 0), ("A", 0), ("A", 1), ("C", 0))}
    )
    expected = [0, 2 / 3, 1, 1 / 2, 0, 2 / 5, 1 / 3, 1 / 2, 0, 2 / 7, 1 / 3, 1 / 4]
    assert list(metrics.evaluate(submission, gold).values()) == pytest.approx(
        [value / 2 for value in expected]
    )
    by_type = metrics.evaluate_by_type(submission, gold)
    assert list(by_type["bridge"].values()) == pytest.approx(expected) and not any(
        by_type["comparison"].values()
    )


def test_yes_and_no_get_no_partial_credit():
    assert metrics.answer_score("no", "no way") == metrics.answer_score("yes sir", "yes") == metrics.Score()


@given(samples.messy_text, samples.messy_text)
def test_precision_and_recall_swap_with_the_roles(a, b):
    forward, backward = metrics.answer_score(a, b), metrics.answer_score(b, a)
    assert (forward.em, forward.prec, forward.recall) == (backward.em, backward.recall, backward.prec)
    assert 0 <= forward.f1 <= 1 and metrics.answer_score(a, a).em == 1
