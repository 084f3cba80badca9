import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_dropaut import DropAutError
from hf_dropaut.inference.conformal import calibrated_deviation, threshold_for, thresholds


@given(count=st.integers(20, 60), percent=st.integers(1, 95))
def test_a_row_left_out_is_covered_as_often_as_asked_and_hardly_more(count, percent):
    scores = np.arange(count, dtype=float)
    covered = [
        score <= threshold_for(thresholds(np.delete(scores, i)), percent / 100) for i, score in enumerate(scores)
    ]
    assert percent * count <= 100 * sum(covered) < percent * count + 100


def test_a_coverage_between_two_saved_ones_gets_the_higher():
    saved = thresholds(np.arange(1.0, 1000))
    assert [round(threshold_for(saved, coverage)) for coverage in (0.9, 0.901, 0.999)] == [900, 910, 999]


def test_rows_that_tie_with_the_threshold_stay_covered_when_they_are_rounded_differently():
    scores = np.repeat(np.float32([0.1, 1.6]), 50)
    assert (np.nextafter(scores, np.float32(2)) <= threshold_for(thresholds(scores), 0.9)).all()


def test_too_few_rows_are_refused():
    with pytest.raises(DropAutError, match=r"Ask for 0\.9 or less"):
        threshold_for(thresholds(np.arange(9.0)), 0.95)


@given(st.lists(st.floats(1e-6, 1e3), min_size=1, max_size=20), st.floats(1e-3, 1e3))
def test_deviations_keep_the_order_of_the_samples_and_the_size_of_the_errors(variances, deviation):
    found = np.array([calibrated_deviation(variance, np.mean(variances), deviation) for variance in sorted(variances)])
    assert np.mean(found**2) == pytest.approx(deviation**2)
    assert (np.diff(found) >= 0).all()
