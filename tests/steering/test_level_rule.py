"""The rule of version 0.1, which `gain=` selects."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hf_dropaut as hd


def test_an_update_follows_the_rule():
    layer = hd.DropAut(4, rate=0.2)
    hd.RateSteering(layer, gain=1.6).update(1.0, torch.tensor(3.0, requires_grad=True))
    assert layer.level.item() == pytest.approx(math.log(0.2 / 0.8) + 1.6 * ((3 - 1) / (3 + 1) - 0.07))


@given(st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), max_size=40))
def test_no_losses_take_the_level_out_of_range(losses):
    layer = hd.DropAut(4, constraint=(0.05, 0.3))
    steering = hd.RateSteering(layer, gain=1.6)
    for pair in losses:
        steering.update(*pair)
        assert 0.05 - 1e-6 <= layer.level.sigmoid() <= 0.3 + 1e-6


@pytest.mark.parametrize("losses", [(math.nan, 1), (1, math.inf), (math.inf, 1), (0, 0)])
def test_unusable_losses_are_skipped(losses):
    layer = hd.DropAut(4)
    hd.RateSteering(layer, gain=1.6).update(*losses)
    assert layer.level.sigmoid().item() == pytest.approx(0.1)


@pytest.mark.parametrize("constraint", [None, (0.0, 1.0)])
def test_the_level_does_not_wind_up(constraint):
    layer = hd.DropAut(4, constraint=constraint)
    steering = hd.RateSteering(layer, gain=1.6)
    for push in [(0.0, 1.0), (1.0, 0.0)]:
        for _ in range(200):
            steering.update(*push)
        at_the_bound = layer.level.item()
        steering.update(*reversed(push))
        assert layer.level.item() - at_the_bound == pytest.approx(1.6 * (push[0] - push[1] - 0.07), abs=1e-5)


@pytest.mark.parametrize(
    ("sites", "options", "ceiling"),
    [(1, {}, 0.8), (8, {}, 0.5), (24, {}, 0.25), (24, {"rate": 0.4}, 0.4), (24, {"constraint": (0, 0.6)}, 0.6)],
)
def test_deeper_models_get_a_lower_ceiling(sites, options, ceiling):
    model = nn.Sequential(*(hd.DropAut(4, **options) for _ in range(sites)))
    steering = hd.RateSteering(model, gain=1.6)
    for _ in range(10):
        steering.update(0.1, 2.0)
    assert list(hd.drop_rates(model).values()) == pytest.approx([ceiling] * sites)
