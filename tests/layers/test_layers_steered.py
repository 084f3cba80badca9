import itertools
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hf_dropaut as hd
from hf_dropaut.layers import LevelDropout, build_layer, fast, reference
from zoo import jitter

NETWORKS = ["dropaut", "units", "bottleneck"]


def layer_of(variant, width=32, dim=-1, **options):
    return build_layer(width, hd.DropAutConfig(variant, **options), dim)


@pytest.mark.parametrize("scaling", ["train", "test"])
def test_mask_gradient_is_exact_for_a_quadratic_loss(monkeypatch, scaling):
    """The estimator, averaged over all 16 masks, against the derivative of the exact expected loss."""
    x, target, mix = torch.randn(4).double(), torch.randn(3).double(), torch.randn(3, 4).double()
    logit = torch.tensor([-2.2, -1.0, 0.0, 0.7], dtype=torch.float64, requires_grad=True)
    divisor = torch.tensor(0.8) if scaling == "test" else None
    expected_loss, estimate = 0, 0
    for bits in itertools.product([False, True], repeat=4):
        kept, keep = torch.tensor(bits), 1 - logit.sigmoid()
        chance = torch.where(kept, keep, 1 - keep).prod()
        expected_loss += chance * (mix @ (x * kept / (keep if divisor is None else divisor)) - target).square().sum()
        monkeypatch.setattr(reference, "sample_kept", lambda shape, rate, kept=kept: kept)
        loss = (mix @ reference.drop(x, logit, (0, 1), divisor) - target).square().sum()
        estimate += chance.detach() * torch.autograd.grad(loss, logit)[0]
    torch.testing.assert_close(estimate, torch.autograd.grad(expected_loss, logit)[0])


@given(
    variant=st.sampled_from([*NETWORKS, "level"]),
    shape=st.lists(st.integers(1, 7), min_size=0, max_size=3),
    width=st.integers(1, 40),
    rate=st.floats(0.01, 0.5),
    transposed=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_fast_path_agrees_with_the_reference(variant, shape, width, rate, transposed, seed):
    torch.manual_seed(seed)
    layer = jitter(layer_of(variant, width, rate=rate, reduction_ratio=4), 0.3).double()
    x = torch.randn(width, *shape).movedim(0, -1) if transposed else torch.randn(*shape, width)
    x, upstream = x.double().requires_grad_(), torch.randn(*shape, width).double()
    results = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast, "BLOCK_PER_THREAD", 64)  # several blocks, the last one short
        for path in (layer, layer._reference_drop if layer.has_network else partial(LevelDropout.forward, layer)):
            torch.manual_seed(seed)
            y = path(x)
            results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@given(seed=st.integers(0, 1000), sparsity=st.floats(0, 0.9), size=st.floats(1e-3, 1e3))
def test_offsets_move_noise_but_keep_its_total(seed, sparsity, size):
    torch.manual_seed(seed)
    x = size * torch.randn(5, 24).double() * (torch.rand(5, 24) > sparsity)
    offset = reference.unit_offset(x, 5 * torch.randn(5, 24).double())
    torch.testing.assert_close((x**2 * offset.exp()).sum(-1), (x**2).sum(-1))
    assert offset.abs().max() <= 2


@given(variant=st.sampled_from(NETWORKS), low=st.floats(0, 0.4), span=st.floats(0, 0.5), seed=st.integers(0, 1000))
def test_rates_stay_in_the_constraint_range(variant, low, span, seed):
    torch.manual_seed(seed)
    rates = jitter(layer_of(variant, constraint=(low, low + span)), 3).drop_rate(torch.randn(9, 32))
    assert low - 1e-6 <= rates.min() <= rates.max() <= low + span + 1e-6


@pytest.mark.parametrize("scaling", ["train", "test"])
@pytest.mark.parametrize("variant", [*NETWORKS, "level", "fixed"])
def test_inference_is_the_mean_of_training(variant, scaling):
    layer = jitter(layer_of(variant, rate=0.3, scaling=scaling), 0.2)
    x = torch.randn(32).expand(40_000, 32)
    y = layer(x)
    torch.testing.assert_close((y == 0).float().mean(0), layer.drop_rate(x)[0], atol=0.012, rtol=0)
    torch.testing.assert_close(y.mean(0), layer.eval()(x)[0], atol=0, rtol=0.025)


@pytest.mark.parametrize("variant", [*NETWORKS, "fixed"])
def test_masks_are_independent(variant):
    layer, x = layer_of(variant, 33, rate=0.3), torch.ones(33, 7001).T
    first, second = ((layer(x) == 0).float().flatten() for _ in range(2))
    pairs = [(first, second), *((first[lag:], first[:-lag]) for lag in (1, 2, 3, 4, 33))]
    assert max(abs(torch.corrcoef(torch.stack(pair))[0, 1]) for pair in pairs) < 4.5 / len(first) ** 0.5


@pytest.mark.parametrize("scaling", ["train", "test"])
@pytest.mark.parametrize("variant", NETWORKS)
def test_every_parameter_learns_and_the_first_layer_from_step_two(variant, scaling):
    layer = layer_of(variant, 64, scaling=scaling)
    optimizer, learning = torch.optim.SGD(layer.parameters(), lr=0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        layer(torch.randn(16, 64)).square().mean().backward()
        learning.append({name for name, p in layer.named_parameters() if p.grad.any()})
        optimizer.step()
    assert learning == [{"weight", "bias"}, set(dict(layer.named_parameters()))]


@pytest.mark.parametrize("variant", NETWORKS)
def test_the_backbone_cannot_steer_the_network(variant):
    layer, x = jitter(layer_of(variant), 0.3), torch.randn(9, 32, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, (y / x).detach())


@pytest.mark.parametrize("variant", NETWORKS)
def test_rates_do_not_collapse_without_steering(variant):
    layer = layer_of(variant, 64, rate=0.3)
    model = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), layer, nn.Linear(64, 3))
    x = torch.randn(256, 10)
    labels, optimizer = x[:, :3].argmax(1), torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    hidden = model[:2](x).detach()
    rates = layer.drop_rate(hidden)
    noise = (hidden**2 * rates / (1 - rates)).sum() / (hidden**2).sum()
    assert hd.drop_rates(model) == {"2": pytest.approx(0.3)}
    assert rates.mean() > 0.2
    assert noise > 0.6 * 0.3 / 0.7


@pytest.mark.parametrize("mode", ["steered", "paper"])
@pytest.mark.parametrize("variant", NETWORKS)
def test_any_axis_can_hold_the_features(variant, mode):
    last = jitter(layer_of(variant, scaling="test", mode=mode))
    channels = layer_of(variant, dim=1, scaling="test", mode=mode)
    channels.load_state_dict(last.state_dict())
    x = torch.randn(2, 32, 3, 5)
    for training in (True, False):
        torch.manual_seed(1)
        expected = last.train(training)(x.movedim(1, -1)).movedim(-1, 1)
        torch.manual_seed(1)
        actual = channels.train(training)(x)
        torch.testing.assert_close(actual, expected)
        assert actual.is_contiguous()


@pytest.mark.parametrize("variant", NETWORKS)
def test_zero_tokens_and_empty_batches_are_harmless(variant):
    layer = jitter(layer_of(variant))
    for x in (torch.zeros(4, 32), torch.zeros(0, 32)):
        layer(x).sum().backward()
        assert all(p.grad.isfinite().all() for p in layer.parameters())


def test_the_output_may_be_changed_in_place():
    x = torch.randn(2, 3, 32, requires_grad=True)
    y = layer_of("bottleneck")(x).relu_()
    y.sum().backward()
    assert torch.equal(x.grad != 0, y != 0)


def test_a_fixed_rate_of_zero_drops_nothing():
    x = torch.randn(5000, 32)
    assert torch.equal(layer_of("fixed", rate=0.0)(x), x)


def test_a_long_run_that_is_never_steered_warns_once():
    layer, x = layer_of("level"), torch.ones(1, 32)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(1200):
            layer(x)
    assert ["not being steered" in str(warning.message) for warning in caught] == [True]


def test_the_wrong_width_names_the_remedy():
    with pytest.raises(hd.DropAutError, match="Set width and dim"):
        hd.UnitsDropAut(8)(torch.ones(2, 8, 5))
    with pytest.raises(hd.DropAutError, match="rate="):
        hd.DropAut(0.1)


def test_the_rate_follows_a_direct_write_to_the_level():
    layer = layer_of("fixed", rate=0.2)
    assert layer.rate == pytest.approx(0.2)
    layer.level.data.zero_()
    assert layer.rate == 0.5
    layer.set_rate(0.1)
    layer.level.data.zero_()
    assert layer.rate == 0.5
