import json

import pytest
import torch
from torch import nn

import hf_dropaut as hd
from hf_dropaut.layers import all_layers
from hf_dropaut.layers.kinds import UNLISTED_MAX_RATE
from zoo import as_if_trained, batch_of, build


def overfitting(model, updates=60, **options):
    steering = hd.RateSteering(model, **options)
    for _ in range(updates):
        steering.update(0.1, 2.0)
    return steering


def test_one_strength_sets_every_kind():
    model = hd.patch_model(build("bert"), kinds={"element": 0.2, "token": 0.5, "path": None})
    steering = overfitting(model, 10)
    assert 0.2 < steering.strength < 1
    tops = {"element": 0.2, "token": 0.5, "path": UNLISTED_MAX_RATE}
    for layer in all_layers(model).values():
        assert layer.rate == pytest.approx(steering.strength * tops[layer.kind])


def test_steering_starts_at_0_or_where_it_was_left_or_at_the_given_rate():
    model = hd.patch_model(build("bert"))
    assert hd.RateSteering(model).strength == 0
    assert max(hd.drop_rates(model).values()) == pytest.approx(0.01)
    assert hd.RateSteering(model).strength == 0
    left = overfitting(model, 10).strength
    assert hd.RateSteering(model).strength == pytest.approx(left)
    hd.RateSteering(given := hd.patch_model(build("bert"), rate=0.15))
    assert hd.drop_rates(given)["head"] == pytest.approx(0.15)


def test_a_constraint_bounds_element_dropout():
    overfitting(model := hd.patch_model(build("bert"), constraint=(0.05, 0.1)))
    assert hd.drop_rates(model)["head"] == pytest.approx(0.1)


def test_the_saved_state_goes_on_as_the_controller_would_have():
    first, second = overfitting(hd.DropAut(4), 7), hd.RateSteering(hd.DropAut(4))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for steering in (first, second):
        steering.update(0.3, 0.25)
    assert first.history == second.history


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
