"""The interval claims a difference that is not there in about 5% of trials, and the sentence says what it found."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hf_dropaut import DropAutError
from hf_dropaut.comparison import Change, Difference, Estimate, Verdict
from hf_dropaut.comparison.metrics import MetricChoice

ROWS = 400
# How far a run's skill varies with its seed, and how far each method suits each row on every seed.
WORLDS = {"luck alone": (0.0, 0.0), "seeds differ": (0.15, 0.0), "rows differ": (0.0, 1.0), "both differ": (0.1, 0.5)}


def simulated(rng, seeds, world, gain=0.0):
    """The change in accuracy between two methods that, without `gain`, are equally good over all seeds and rows."""
    by_seed, by_row = WORLDS[world]
    ease = rng.normal(1.2, 1, ROWS)
    arms = []
    for skill in (0.0, gain):
        margins = ease + skill + by_row * rng.normal(size=ROWS) + by_seed * rng.normal(size=(seeds, 1))
        correct = margins + 0.4 * rng.normal(size=(seeds, ROWS)) > 0
        arms.append([Estimate.of_ratio(row, np.ones(ROWS)) for row in correct])
    return Change.of("accuracy", *arms, greater_is_better=True)


def claims(seeds, world, trials, gain=0.0):
    rng = np.random.default_rng(seeds)
    return np.mean([simulated(rng, seeds, world, gain).outcome != "no clear difference" for _ in range(trials)])


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_false_claims_are_about_one_in_twenty(seeds):
    rates = [claims(seeds, world, 200) for world in WORLDS]
    assert max(rates) < 0.09
    assert 0.015 < np.mean(rates) < 0.06


def test_a_real_gain_is_found():
    assert claims(5, "seeds differ", 40, gain=0.6) > 0.9


def test_rows_that_every_seed_gains_on_are_still_only_a_few_rows():
    before = np.arange(ROWS) % 2.0
    after = before.copy()
    after[:4] = 1
    scores = [[Estimate.of_ratio(correct, np.ones(ROWS))] * 5 for correct in (before, after)]
    assert Difference.between(*scores).margin > 2 / ROWS


@given(st.lists(st.integers(-100, 100), min_size=2, max_size=9).filter(lambda values: len(set(values)) > 1))
def test_over_seeds_alone_the_interval_is_students(values):
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    difference = Difference.between([Estimate(0)] * len(values), [Estimate(value) for value in values])
    assert (difference.mean - difference.margin, difference.mean + difference.margin) == pytest.approx((low, high))
    assert not difference.covers_rows


def test_with_a_group_for_each_row_and_equal_seeds_it_is_students_over_the_rows():
    gains = np.random.default_rng(0).normal(size=20)
    before, after = ([Estimate.of_ratio(values, np.ones(20))] * 3 for values in (np.zeros(20), gains))
    low, high = stats.ttest_1samp(gains, 0).confidence_interval()
    assert Difference.between(before, after).margin == pytest.approx((high - low) / 2)


def change(name, before, gain, margin, is_greater=True):
    return Change(name, (before,) * 2, (before + gain,) * 2, Difference(gain, margin, True), is_greater)


@pytest.mark.parametrize(
    ("metric", "log_loss", "figures", "conclusion"),
    [
        (
            change("accuracy", 0.841, 0.009, 0.006),
            None,
            "accuracy 84.1 -> 85.0: +0.9 (95%: +0.3 to +1.5)",
            "Steering helped",
        ),
        (
            change("rmse", 0.5, 0.1, 0.0999, False),
            None,
            "rmse 0.5000 -> 0.6000: +0.1000 (95%: +0.0001 to +0.1999)",
            "Steering hurt",
        ),
        (
            change("f1", 0.5, 0.01, 0.02),
            change("log-loss", 1, 0.1, 0.2, False),
            "f1 0.500 -> 0.510: +0.010 (95%: -0.010 to +0.030); "
            "log-loss 1.000 -> 1.100: +0.100 (95%: -0.100 to +0.300)",
            "No clear difference",
        ),
        (
            change("accuracy", 0.8, 0, 0),
            change("log-loss", 1, -0.2, 0.1, False),
            "accuracy 80.0 -> 80.0: the same on every seed; log-loss 1.000 -> 0.800: -0.200 (95%: -0.300 to -0.100)",
            "No clear difference in accuracy, but the log-loss is clearly lower",
        ),
        (
            Change.of("loss", [Estimate(2)], [Estimate(1)], greater_is_better=False),
            None,
            "loss 2.000 -> 1.000: -1.000 (one seed gives no interval)",
            "No clear difference",
        ),
        (
            Change.of("pearson", [Estimate(np.nan), Estimate(0)], [Estimate(1), Estimate(1)], greater_is_better=True),
            None,
            "pearson is not finite in some run, so it cannot be compared",
            "No clear difference",
        ),
    ],
)
def test_the_sentence(metric, log_loss, figures, conclusion):
    time = Change.of_seconds([100, 100], [104, 104])
    assert str(Verdict(metric, log_loss, (1, 2), time)) == f"{figures}, at 1.04 times the time. {conclusion}."


FASTER, AS_FAST, SLOWER = (59, 60, 61), (70, 100, 120), (119, 120, 121)


@pytest.mark.parametrize(
    ("gain", "margin", "seconds", "outcome", "training", "accuracy"),
    [
        (-0.004, 0.007, FASTER, "helped", "took 40% less time", "may be up to 1.1 worse"),
        (-0.02, 0.05, FASTER, "trade-off", "took 40% less time", "may be up to 7.0 worse"),
        (-0.01, 0.005, FASTER, "trade-off", "took 40% less time", "is clearly worse"),
        (0.02, 0.01, FASTER, "helped", "took 40% less time", "is clearly better"),
        (0.0, 0.0, AS_FAST, "no clear difference", "was not clearly faster", "is no worse"),
        (-0.02, 0.01, AS_FAST, "hurt", "was not clearly faster", "is clearly worse"),
        (0.0, 0.0, SLOWER, "hurt", "took 20% more time", "is no worse"),
        (0.02, 0.01, SLOWER, "trade-off", "took 20% more time", "is clearly better"),
    ],
)
def test_a_verdict_on_score_and_time(gain, margin, seconds, outcome, training, accuracy):
    time = Change.of_seconds([100] * 3, seconds)
    verdict = Verdict(change("accuracy", 0.9, gain, margin), None, (1, 2, 3), time, weighs_time=True)
    assert verdict.outcome == outcome
    assert f"{outcome}: training {training}, and the accuracy {accuracy}." in str(verdict).lower()


def test_which_metric_decides():
    names = ["precision", "recall", "f1", "macro_f1", "accuracy", "loss"]
    assert MetricChoice().choose(names) == MetricChoice(None, None, "loss", False).choose(names) == ("f1", True)
    assert MetricChoice(None, None, "macro_f1", True).choose(names) == ("macro_f1", True)
    assert MetricChoice("eval_loss", None, "f1", True).choose(names) == ("loss", False)


@pytest.mark.parametrize(
    ("name", "asked", "for_best_model", "expected"),
    [
        ("MeanAbsoluteError", None, (), False),
        ("rougeL", None, ("loss", False), True),
        ("error_type_f1", None, ("error_type_f1", True), True),
        ("regret", None, ("regret", False), False),
        ("mae", None, ("neg_mae", True), False),
        ("f1", False, ("f1", True), False),
        ("regret", None, (), None),
        ("error_type_f1", None, (), None),
        ("mcrmse", None, ("mcrmse", True), None),  # as Transformers fills it in
    ],
)
def test_which_way_is_better_is_known_or_asked(name, asked, for_best_model, expected):
    choice = MetricChoice(None, asked, *for_best_model)
    if expected is None:
        with pytest.raises(DropAutError, match="Pass greater_is_better"):
            choice.choose([name])
    else:
        assert choice.choose([name]) == (name, expected)
