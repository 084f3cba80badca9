"""Paper mode against equations 6 to 15, worked here in NumPy."""

import numpy as np
import pytest
import torch

import hf_dropaut as hd
from zoo import jitter, parameter_count

LAYERS = [hd.DropAut, hd.UnitsDropAut, hd.BottleneckDropAut]


def paper_rate(layer, x, constraint):
    p = {name: value.detach().double().numpy() for name, value in layer.named_parameters()}
    y = x.double().numpy()
    if isinstance(layer, hd.BottleneckDropAut):
        y = np.maximum(y @ p["hidden_weight"].T + p["hidden_bias"], 0)  # eq. 14
    q = 1 / (1 + np.exp(-(y @ p["weight"].T + p["bias"])))  # eq. 7, 11, 15
    q = q.mean() if isinstance(layer, hd.DropAut) else q
    return np.broadcast_to(np.minimum(np.maximum(q, constraint[0]), constraint[1]), x.shape)  # eq. 8, 12


@pytest.mark.parametrize("constraint", [(0.0, 1.0), (0.1, 0.45)])
@pytest.mark.parametrize("cls", LAYERS)
def test_inference_multiplies_by_the_keep_rate(cls, constraint):
    layer = jitter(cls(32, mode="paper", scaling="test", constraint=constraint)).eval()
    x = torch.randn(5, 6, 32)
    np.testing.assert_allclose(layer(x), (1 - paper_rate(layer, x, constraint)) * x.numpy(), atol=1e-5)  # eq. 10


@pytest.mark.parametrize("scaling", ["train", "test"])
@pytest.mark.parametrize("cls", LAYERS)
def test_training_drops_each_unit_at_its_rate(cls, scaling):
    layer = jitter(cls(32, mode="paper", scaling=scaling, constraint=(0.1, 0.8)))
    x = torch.randn(32).expand(20_000, 32)
    q, y = paper_rate(layer, x, (0.1, 0.8)), layer(x).detach().numpy()
    np.testing.assert_allclose((y == 0).mean(0), q[0], atol=0.016)  # eq. 13; 4.5 standard errors
    kept_value = x.numpy() / (1 - q) if scaling == "train" else x.numpy()  # eq. 6 and 4
    np.testing.assert_allclose(y[y != 0], kept_value[y != 0], rtol=1e-5)


@pytest.mark.parametrize("cls", LAYERS)
def test_train_scaling_is_the_identity_at_inference(cls):
    x = torch.randn(3, 32)
    assert torch.equal(cls(32, mode="paper").eval()(x), x)


@pytest.mark.parametrize("cls", LAYERS)
def test_exactly_the_parameters_without_a_gradient_are_frozen(cls):
    assert not any(p.requires_grad for p in cls(32, mode="paper", scaling="test").parameters())
    layer = cls(32, mode="paper", scaling="train")
    layer(torch.randn(50, 32)).square().sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in layer.parameters())


def test_no_gradient_passes_through_the_mask():
    layer, x = hd.UnitsDropAut(32, mode="paper", scaling="test"), torch.randn(9, 32, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert torch.equal(x.grad, (y != 0).float())


def test_a_saturated_network_does_not_divide_by_zero():
    layer = hd.UnitsDropAut(8, mode="paper")
    layer.bias.data.fill_(100)
    assert layer(torch.randn(5000, 8)).isfinite().all()


def test_weights_are_glorot_uniform():
    weight, bound = hd.UnitsDropAut(200, mode="paper").weight, (6 / 400) ** 0.5
    assert weight.abs().max() <= bound
    assert weight.std().item() == pytest.approx(bound / 3**0.5, rel=0.02)


@pytest.mark.parametrize(("cls", "added"), list(zip(LAYERS, [3_341, 855_296, 110_032], strict=True)))
def test_thirteen_sites_add_the_parameters_of_the_papers_imdb_model(cls, added):
    assert 13 * parameter_count(cls(256)) == added
