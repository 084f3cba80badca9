"""Activation checkpointing, bf16 and torch.compile."""

import pytest
import torch

import hf_dropaut as hd
from hf_dropaut.layers import build_layer, named_layers
from zoo import as_if_trained, batch_of, build, jitter, logits, loss_of, set_strength

VARIANTS = ["dropaut", "units", "bottleneck", "level"]


def gradients(model, batch):
    torch.manual_seed(1)
    model.zero_grad()
    loss_of(model, batch).backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("name", "variant"), [("bert", "bottleneck"), ("vit", "dropaut"), ("t5", "units")])
def test_checkpointing_gives_the_same_gradients(name, variant, reentrant):
    model = as_if_trained(hd.patch_model(build(name, use_cache=False), variant=variant), vectors=False).train()
    expected = gradients(model, batch_of(name))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(model, batch_of(name)), expected)


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("rate", [0.01, 0.3])
@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_keeps_the_stated_rate(variant, rate, pure):
    layer, x = build_layer(64, hd.DropAutConfig(variant, rate=rate)), (1 + torch.rand(30_000, 64)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=not pure):
        y = (layer.bfloat16() if pure else layer)(x)
    assert y.dtype == torch.bfloat16
    assert (y == 0).double().mean().item() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / x.numel()) ** 0.5)
    assert (y.double().sum() / x.double().sum()).item() == pytest.approx(1, abs=0.002)


def test_small_steering_steps_survive_in_a_bf16_model():
    model = hd.patch_model(build("bert")).bfloat16()
    set_strength(model, 0.0002)
    assert hd.drop_rates(model)["head"] == pytest.approx(0.1 + 0.0002 * 0.2, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", VARIANTS[:3])
def test_autocast_gradients_are_close_to_fp32(variant, dtype):
    layer, x = jitter(build_layer(32, hd.DropAutConfig(variant, reduction_ratio=2))), 3 * torch.randn(40, 32)
    results = []
    for enabled in (False, True):
        torch.manual_seed(3)
        with torch.autocast("cpu", dtype, enabled=enabled):
            y = layer(x)
        results.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(y.square().mean(), list(layer.parameters()))])
        )
    assert torch.cosine_similarity(*results, dim=0) > 0.97


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", hd.DropAutConfig()),
        ("vit", hd.DropAutConfig("dropaut")),
        ("vit", hd.DropAutConfig.paper("units")),
        ("electra", hd.DropAutConfig("level")),
    ],
)
def test_a_model_compiles_as_one_graph(name, settings):
    torch._dynamo.reset()
    batch = batch_of(name)
    model = as_if_trained(hd.patch_model(build(name, num_hidden_layers=1), settings, example_inputs=batch))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(compiled, batch), logits(model, batch))
    loss_of(compiled.train(), batch).backward()
    assert all(p.grad.any() for layer in named_layers(model).values() for p in layer.parameters() if p.requires_grad)


def test_a_compiled_layer_follows_steering_without_recompiling():
    torch._dynamo.reset()
    layer, x = hd.BottleneckDropAut(64), torch.ones(4000, 64)
    compiled = torch.compile(layer, fullgraph=True)
    compiled(x).sum().backward()
    set_strength(layer, 0.5)
    with torch.compiler.set_stance("fail_on_recompile"):
        realised = (compiled(x) == 0).float().mean().item()
    assert realised == pytest.approx(hd.drop_rates(layer)[""], abs=0.004)
    assert realised > 0.13
