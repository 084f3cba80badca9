import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_dropaut.methods.dropout import rule


def curve(total, train, held_out, noise=0.0, seed=0):
    """The strength by step. The two losses are functions of the share of the run and of the strength."""
    rng, state, every, strengths = random.Random(seed), rule.State(first=train(0, 0)), rule.interval(total), {0: 0.0}
    for step in range(every, total + 1, every):
        losses = [train(past / total, state.strength) + rng.gauss(0, noise) for past in range(step - every, step)]
        held = held_out(step / total, state.strength) + rng.gauss(0, noise)
        state = rule.update(state, losses, held, every, total)
        strengths[step] = state.strength
    return strengths


def learning(share, strength):
    return 1 + 2 * math.exp(-12 * share)


def memorising(share, strength):
    return learning(share, strength) - min(0.6, 2 * share) + strength


@given(st.lists(st.tuples(st.floats(), st.floats()), max_size=40), st.integers(1, 10**6))
def test_no_losses_take_the_strength_out_of_range(losses, total):
    state = rule.State()
    for train, held_out in losses:
        state = rule.update(state, [train], held_out, 5, total)
        assert 0 <= state.strength <= 1
        assert all(map(math.isfinite, vars(state).values()))


def test_the_gap_is_the_share_of_the_fall_that_held_out_data_did_not_get():
    assert rule.gap(3.0, 1.0, 1.5) == pytest.approx(0.25)
    assert rule.gap(3.0, 2.9, 3.2) == pytest.approx(0.3 / 0.6)
    assert rule.gap(-1.0, -3.0, -2.0) == pytest.approx(0.5)
    assert (rule.gap(0.0, 0.0, 0.0), rule.gap(0.0, 0.0, 1.0)) == (0, 1)


@given(st.floats(1e-3, 1e3))
def test_the_scale_of_the_loss_does_not_matter(scale):
    scaled = curve(500, lambda *x: scale * memorising(*x), lambda *x: scale * learning(*x))
    assert scaled == pytest.approx(curve(500, memorising, learning), abs=1e-6)


@pytest.mark.parametrize("total", [200, 2000, 200_000])
def test_runs_of_any_length_settle_where_the_losses_meet(total):
    strengths = curve(total, memorising, learning, noise=0.05)
    assert max(abs(value - 0.6) for step, value in strengths.items() if step > 0.7 * total) < 0.12


def test_long_runs_pay_for_fewer_held_out_batches():
    lengths = (10, 400, 1000, 1600, 6400, 12_800, 25_600, 10**6)
    assert [rule.interval(total) for total in lengths] == [4, 4, 10, 16, 16, 32, 64, 64]


@pytest.mark.parametrize("seed", range(10))
def test_noise_alone_leaves_the_strength_low(seed):
    def still(share, strength):
        return 4.0

    assert max(curve(600, still, still, noise=0.3, seed=seed).values()) < 0.1


@given(total=st.integers(500, 5000) | st.integers(5000, 30_000), seed=st.integers(0, 99), noise=st.floats(0, 3))
def test_the_curve_is_readable(total, seed, noise):
    strengths = curve(total, memorising, learning, noise, seed)
    held = [strengths[step - step % rule.interval(total)] for step in range(total + 1)]
    window = int(0.02 * total)
    assert max(abs(late - early) for early, late in zip(held, held[window:], strict=False)) <= 0.15
