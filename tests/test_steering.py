import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hf_dropaut as hd
from zoo import as_if_trained, batch_of, build


def test_an_update_follows_the_rule():
    layer = hd.DropAut(4, rate=0.2)
    hd.RateSteering(layer).update(1.0, torch.tensor(3.0, requires_grad=True))
    assert layer.level.item() == pytest.approx(math.log(0.2 / 0.8) + 1.6 * ((3 - 1) / (3 + 1) - 0.07))


@given(st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), max_size=40))
def test_no_losses_take_the_level_out_of_range(losses):
    layer = hd.DropAut(4, constraint=(0.05, 0.3))
    steering = hd.RateSteering(layer)
    for pair in losses:
        steering.update(*pair)
        assert 0.05 - 1e-6 <= layer.level.sigmoid() <= 0.3 + 1e-6


@pytest.mark.parametrize("losses", [(math.nan, 1), (1, math.inf), (math.inf, 1), (0, 0)])
def test_unusable_losses_are_skipped(losses):
    layer = hd.DropAut(4)
    hd.RateSteering(layer).update(*losses)
    assert layer.level.sigmoid().item() == pytest.approx(0.1)


@pytest.mark.parametrize("constraint", [None, (0.0, 1.0)])
def test_the_level_does_not_wind_up(constraint):
    layer = hd.DropAut(4, constraint=constraint)
    steering = hd.RateSteering(layer)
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
    steering = hd.RateSteering(model)
    for _ in range(10):
        steering.update(0.1, 2.0)
    assert list(hd.drop_rates(model).values()) == pytest.approx([ceiling] * sites)


@pytest.mark.parametrize("settings", [hd.DropAutConfig("fixed"), hd.DropAutConfig.paper()])
def test_fixed_and_paper_layers_never_move(settings):
    model = hd.patch_model(build("bert"), settings)
    before = hd.drop_rates(model)
    hd.RateSteering(model).update(0.1, 2.0)
    assert hd.drop_rates(model) == before


@pytest.mark.parametrize(("examples", "rises"), [(32, True), (4096, False)])
def test_the_rate_rises_only_when_the_model_overfits(examples, rises):
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), hd.BottleneckDropAut(64), nn.Linear(64, 4))
    x = torch.randn(examples + 512, 20)
    labels = x[:, :4].argmax(1)
    optimizer, steering = torch.optim.Adam(model.parameters(), lr=5e-3), hd.RateSteering(model)
    for step in range(150):
        rows = torch.randint(examples, (256,))
        loss = nn.functional.cross_entropy(model.train()(x[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 5 == 4:
            steering.update(loss, nn.functional.cross_entropy(model.eval()(x[examples:]), labels[examples:]))
    rate = hd.drop_rates(model)["2"]
    assert rate > 0.4 if rises else rate < 0.15


def test_rates_on_a_batch_ignore_padding_and_leave_modes_alone():
    model = as_if_trained(hd.patch_model(build("bert"))).train()
    model.bert.embeddings.eval()
    ids = batch_of("bert")["input_ids"][:1]
    padded = hd.drop_rates(model, {"input_ids": ids, "attention_mask": ids != 0})
    assert padded == pytest.approx(hd.drop_rates(model, {"input_ids": ids[:, :5]}), abs=1e-6)
    assert padded != hd.drop_rates(model)
    assert model.training
    assert not model.bert.embeddings.training


@pytest.mark.parametrize("function", [hd.RateSteering, hd.drop_rates])
def test_an_unpatched_model_is_refused(function):
    with pytest.raises(hd.DropAutError, match="patch_model"):
        function(nn.Linear(2, 2))
