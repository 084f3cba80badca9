"""The interval claims a difference that is not there in about 5% of trials, and the sentence says what it found."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hf_dropaut.comparison import Change, Difference, Score, Verdict
from hf_dropaut.comparison.metrics import choose_metric, is_greater_better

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
        arms.append([Score.of_ratio(row, np.ones(ROWS)) for row in correct])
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
    scores = [[Score.of_ratio(correct, np.ones(ROWS))] * 5 for correct in (before, after)]
    assert Difference.between(*scores).margin > 2 / ROWS


@given(st.lists(st.integers(-100, 100), min_size=2, max_size=9).filter(lambda values: len(set(values)) > 1))
def test_over_seeds_alone_the_interval_is_students(values):
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    difference = Difference.between([Score(0)] * len(values), [Score(value) for value in values])
    assert (difference.mean - difference.margin, difference.mean + difference.margin) == pytest.approx((low, high))
    assert not difference.covers_rows


def test_with_a_group_for_each_row_and_equal_seeds_it_is_students_over_the_rows():
    gains = np.random.default_rng(0).normal(size=20)
    before, after = ([Score.of_ratio(values, np.ones(20))] * 3 for values in (np.zeros(20), gains))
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
            Change.of("loss", [Score(2)], [Score(1)], greater_is_better=False),
            None,
            "loss 2.000 -> 1.000: -1.000 (one seed gives no interval)",
            "No clear difference",
        ),
        (
            Change.of("pearson", [Score(np.nan), Score(0)], [Score(1), Score(1)], greater_is_better=True),
            None,
            "pearson is not finite in some run, so it cannot be compared",
            "No clear difference",
        ),
    ],
)
def test_the_sentence(metric, log_loss, figures, conclusion):
    assert str(Verdict(metric, log_loss, (1, 2), 100, 104)) == f"{figures}, at 1.04 times the time. {conclusion}."


def test_the_metric_and_its_direction():
    names = ["precision", "recall", "f1", "macro_f1", "accuracy", "loss"]
    assert choose_metric(names, None, None) == choose_metric(names, None, "loss") == "f1"
    assert choose_metric(names, None, "eval_news_macro_f1") == "macro_f1"
    assert choose_metric(names, "eval_loss", "f1") == "loss"
    assert not any(is_greater_better(name, name, True) for name in ("RMSE", "wer", "log-loss", "mean_error", "ppl"))
    assert all(is_greater_better(name, "loss", False) for name in ("pearson", "ner_f1", "PER_f1", "neg_mse", "rougeL"))
    assert not is_greater_better("regret", "eval_regret", False)
