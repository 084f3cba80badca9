"""What parts the two losses in the first pass is no overfitting, and hides none."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_dropaut.methods.dropout.controller import Controller

STEPS, PASS = 1000, 100


def learned(step):
    return 0.5 + 1.8 * math.exp(-step / 25)


def memorised(step):
    return learned(step) * math.exp(-max(step - PASS, 0) / 150)


def strengths(train, held_out, seed=0, steps_per_pass=PASS, total=STEPS, change=lambda loss: loss):
    """By step, for losses with 2% of noise. Dropout raises the training loss."""
    rng, controller = random.Random(seed), Controller(total, steps_per_pass)
    controller.opening_held_out = held_out(1)
    for step in range(1, total + 1):
        controller.losses.append(change(train(step) * (1 + controller.strength)) * rng.gauss(1, 0.02))
        if controller.is_due(step):
            controller.advance(step, held_out(step) * rng.gauss(1, 0.02), lambda strength: strength)
    return {reading.step: reading.strength for reading in controller.history}


MISMATCHES = {
    "none": lambda loss: loss,
    "summed": lambda loss: 32 * loss,
    "divided": lambda loss: loss / 4,
    "penalised": lambda loss: loss + 1,
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
@pytest.mark.parametrize("seed", range(3))
def test_a_mismatch_neither_raises_the_strength_nor_hides_overfitting(mismatch, seed):
    change = MISMATCHES[mismatch]
    assert max(strengths(learned, learned, seed, change=change).values()) < 0.2
    assert max(strengths(memorised, learned, seed, change=change).values()) > 0.8


@given(hardness=st.floats(0, 0.5), seed=st.integers(0, 99))
def test_a_harder_held_out_set_is_no_overfitting(hardness, seed):
    def harder(step):
        return learned(step) + hardness * (learned(0) - learned(step))

    assert max(strengths(learned, harder, seed).values()) < 0.3


def test_wrong_held_out_labels_are_no_overfitting_and_hide_none():
    def improving(step):
        return learned(step) - 0.25 * step / STEPS

    def mislabelled(step):  # a surer model pays more for each wrong label
        return 0.8 * improving(step) + 0.2 * (2.3 + 2.3 * math.log(2.3 / improving(step)))

    assert max(strengths(improving, mislabelled).values()) == 0
    assert max(strengths(memorised, mislabelled).values()) > 0.8


def test_a_penalty_that_shrinks_with_the_loss_is_no_overfitting():
    assert max(strengths(lambda step: learned(step) + math.exp(-step / 25) + 0.3, learned).values()) < 0.2


@given(steps_per_pass=st.integers(1, 1200))
def test_nothing_moves_before_examples_repeat(steps_per_pass):
    found = strengths(lambda step: 2.3 * 0.99**step, lambda step: 2.3, steps_per_pass=steps_per_pass)
    assert not any(strength for step, strength in found.items() if step <= steps_per_pass)


def test_a_loss_that_is_not_finite_costs_only_itself():
    assert max(strengths(lambda step: memorised(step) if step % 7 else math.nan, learned).values()) > 0.8


def test_the_rule_has_no_cliff_in_the_length_of_the_run():
    ends = [strengths(memorised, learned, total=total) for total in (499, 500)]
    first, second = (max(step for step, strength in found.items() if strength < 0.5) for found in ends)
    assert first == pytest.approx(second, abs=12)
