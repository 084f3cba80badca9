import pytest
import torch
from torch import nn

import hf_dropaut as hd
from hf_dropaut.layers import all_layers
from hf_dropaut.layers.kinds import UNLISTED_MAX_RATE
from zoo import as_if_trained, batch_of, build, set_strength


def steering_of(model, **options):
    return hd.steer(model, held_out=[1.0], loss_fn=lambda _, loss: loss, total_steps=100, **options)


def test_one_strength_sets_every_kind_from_its_own_rate_up():
    model = set_strength(hd.patch_model(build("bert"), kinds={"element": 0.2, "token": 0.5, "path": None}), 0.4)
    expected = {"element": 0.1 + 0.4 * 0.1, "token": 0.4 * 0.5, "path": 0.4 * UNLISTED_MAX_RATE}
    for layer in all_layers(model).values():
        assert layer.rate == pytest.approx(expected[layer.kind])


def test_steering_starts_at_the_models_own_rates_or_where_it_was_left():
    model = hd.patch_model(build("bert"))
    assert (steering_of(model).strength, max(hd.drop_rates(model).values())) == (0, pytest.approx(0.1))
    assert steering_of(set_strength(model, 0.6)).strength == pytest.approx(0.6)
    assert steering_of(undropped := hd.patch_model(build("vit"))).strength == 0
    assert max(hd.drop_rates(undropped).values()) == 0


@pytest.mark.parametrize(("rate", "at_full_strength"), [(0.15, 0.3), (0.45, 0.45)])
def test_a_rate_that_was_given_is_never_gone_under(rate, at_full_strength):
    model = hd.patch_model(build("bert"), rate=rate)
    assert hd.drop_rates(set_strength(model, 0))["head"] == pytest.approx(rate)
    assert hd.drop_rates(set_strength(model, 1))["head"] == pytest.approx(at_full_strength)


def test_a_constraint_bounds_element_dropout():
    model = set_strength(hd.patch_model(build("bert"), constraint=(0.05, 0.15)), 1)
    assert hd.drop_rates(model)["head"] == pytest.approx(0.15)


@pytest.mark.parametrize("settings", [hd.DropAutConfig("fixed"), hd.DropAutConfig.paper()])
def test_fixed_and_paper_layers_are_not_steered(settings):
    model = hd.patch_model(build("bert"), settings)
    with steering_of(model) as steering:
        assert steering.results["dropout"].plan == "fixed"
    with pytest.raises(hd.DropAutError, match="export_plain"):
        steering_of(model, kinds="element")


@pytest.mark.parametrize(("examples", "rises"), [(32, True), (4096, False)])
def test_the_rate_rises_only_when_the_model_overfits(examples, rises):
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), hd.BottleneckDropAut(64), nn.Linear(64, 4))
    x = torch.randn(examples + 512, 20)
    labels = x[:, :4].argmax(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    with hd.steer(model, held_out=[(x[examples:], labels[examples:])], total_steps=150) as steering:
        for _ in range(150):
            rows = torch.randint(examples, (256,))
            loss = nn.functional.cross_entropy(model(x[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steering.step(loss)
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


def test_an_unpatched_model_has_no_rates_to_read():
    with pytest.raises(hd.DropAutError, match="patch_model"):
        hd.drop_rates(nn.Linear(2, 2))
