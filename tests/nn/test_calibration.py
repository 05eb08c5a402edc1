import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn.config import Curve
from amgn.nn.calibration import calibrated, fit_curve


@settings(max_examples=10, deadline=None, derandomize=True)
@given(slope=st.floats(0.3, 2), bias=st.floats(-1.5, 1.5))
def test_the_curve_that_made_the_outcomes_is_recovered(slope, bias):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, 5_000)
    right = random.random(len(logits)) < 1 / (1 + np.exp(-slope * logits - bias))
    curve = fit_curve((1 / (1 + np.exp(-logits))).tolist(), right.tolist())
    assert (curve.slope, curve.bias) == pytest.approx((slope, bias), abs=0.15)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1, max_size=40))
def test_any_outcomes_give_a_rising_curve_of_probabilities(outcomes):
    curve = fit_curve(*zip(*outcomes, strict=True))
    values = [calibrated(probability, curve) for probability in (0, 0.3, 0.9, 1)]
    assert values == sorted(values) and values[0] >= 0 and values[-1] <= 1


def test_no_curve_changes_nothing():
    assert calibrated(0.123, None) == 0.123
    assert calibrated(0.5, Curve(slope=3, bias=np.log(3))) == pytest.approx(0.75)
