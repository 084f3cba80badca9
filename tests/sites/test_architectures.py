"""One suite for every architecture."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_model, save_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import hf_dropaut as hd
from helpers import assert_same_tensors
from hf_dropaut.layers import named_layers
from zoo import (
    ARCHITECTURES,
    TRANSFORMERS,
    as_if_trained,
    assert_same_logits,
    auto_class_of,
    batch_of,
    build,
    logits,
    loss_of,
    parameter_count,
)

every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)
GENERATORS = [("gpt2", AutoModelForCausalLM), ("t5", AutoModelForSeq2SeqLM)]


def patched(name, model=None, **options):
    examples = {"example_inputs": batch_of(name)} if name == "electra" else {}
    return hd.patch_model(model or build(name), variant="bottleneck", reduction_ratio=2, **examples, **options)


@every_architecture
@pytest.mark.parametrize("scaling", ["train", "test"])
def test_patching_leaves_outputs_unchanged(name, scaling):
    model, batch = build(name), batch_of(name)
    before = logits(model, batch)
    after = logits(patched(name, model, scaling=scaling), batch)
    torch.testing.assert_close(after, before, rtol=0, atol=0 if scaling == "train" else 1e-5)


@every_architecture
def test_every_site_runs_once_and_learns(name):
    model, calls = patched(name, rate=0.1).train(), []
    layers = named_layers(model)
    for site, layer in layers.items():
        layer.register_forward_hook(lambda *_, site=site: calls.append(site))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model, batch_of(name)).backward()
        optimizer.step()
    assert calls == 2 * list(layers)
    assert len(layers) >= 5
    assert [(site, n) for site, layer in layers.items() for n, p in layer.named_parameters() if not p.grad.any()] == []


@every_architecture
@pytest.mark.parametrize("scaling", ["train", "test"])
def test_save_and_load(name, scaling, tmp_path):
    model = as_if_trained(patched(name, scaling=scaling))
    if name in TRANSFORMERS:
        model.save_pretrained(tmp_path)
        loaded = auto_class_of(name).from_pretrained(tmp_path)
    else:
        save_model(model, tmp_path / "model.safetensors")
        load_model(loaded := patched(name, scaling=scaling), tmp_path / "model.safetensors")
    assert type(loaded) is type(model)
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    assert_same_logits(loaded, model, batch_of(name))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_the_backbone_loads_from_a_classifier(name, tmp_path):
    model = as_if_trained(patched(name))
    model.save_pretrained(tmp_path)
    saved, loaded = model.base_model.state_dict(), AutoModel.from_pretrained(tmp_path).base_model.state_dict()
    shared = [key for key in loaded if "pooler" not in key and "dropaut_token" not in key]
    assert any("dropaut" in key for key in shared)
    assert all(torch.equal(loaded[key], saved[key]) for key in shared)


@pytest.mark.parametrize("name", [name for name in TRANSFORMERS if name != "electra"])
def test_a_stock_checkpoint_loads_with_a_patched_config(name, tmp_path):
    stock = build(name)
    stock.save_pretrained(tmp_path)
    model = auto_class_of(name).from_pretrained(tmp_path, config=hd.patch_config(stock.config))
    assert_same_logits(model, stock, batch_of(name))
    assert hd.drop_rates(model, batch_of(name)) == pytest.approx(hd.drop_rates(hd.patch_model(stock)))


@every_architecture
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_layers(name, duplicate):
    model, batch = as_if_trained(patched(name)), batch_of(name)
    before, twin = logits(model, batch), duplicate(model)
    assert torch.equal(logits(twin, batch), before)
    assert not torch.equal(logits(as_if_trained(twin), batch), before)
    assert torch.equal(logits(model, batch), before)


@every_architecture
def test_plain_export(name):
    stock, batch = build(name), batch_of(name)
    model = as_if_trained(patched(name, copy.deepcopy(stock)))
    for site, layer in named_layers(model).items():
        if site.endswith("probabilities"):  # no weight lies beside them
            layer.set_scale(None)
    if name == "t5":  # both stacks share one embedding
        for site in ("encoder.embeddings", "decoder.embeddings"):
            named_layers(model)[site].set_scale(None)
    expected, plain = logits(model, batch), hd.export_plain(model)
    assert not torch.allclose(expected, logits(stock, batch), atol=1e-3)
    torch.testing.assert_close(logits(plain, batch), expected, atol=1e-5, rtol=0)
    assert (type(plain), repr(plain), parameter_count(plain)) == (type(stock), repr(stock), parameter_count(stock))
    assert plain.state_dict().keys() == stock.state_dict().keys()
    assert torch.equal(logits(model, batch), expected)


@every_architecture
@pytest.mark.usefixtures("any_gain_is_kept")
def test_the_head_is_fitted_from_one_pass_over_the_data(name):
    model, batches, passes = build(name), [batch_of(name)] * 3, []
    model.register_forward_hook(lambda *_: passes.append(1))
    report = hd.fit_scale_vectors(model, batches, batches[:1])
    assert len(passes) <= 4 + 3  # the batches, and a few looks at the first
    assert report.after.loss < report.before.loss
    assert loss_of(model, batches[0]).item() == pytest.approx(report.after.loss, abs=1e-5)


@pytest.mark.parametrize(("name", "auto"), GENERATORS)
@pytest.mark.parametrize("variant", ["dropaut", "bottleneck"])
def test_generate_agrees_with_and_without_the_cache(name, auto, variant):
    model = as_if_trained(hd.patch_model(build(name, auto), variant=variant, scaling="test"))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    cached, uncached = (model.generate(torch.tensor([[5, 6, 7]]), use_cache=use, **options) for use in (True, False))
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "auto"), GENERATORS)
@pytest.mark.parametrize("variant", ["dropaut", "units", "bottleneck"])
def test_no_rate_sees_later_tokens(name, auto, variant):
    model, seen = as_if_trained(hd.patch_model(build(name, auto), variant=variant, scaling="test")), []
    for site, layer in named_layers(model).items():
        if not site.startswith("encoder"):
            layer.register_forward_pre_hook(lambda layer, args: seen.append(layer.drop_rate(args[0])))
    for ids in (torch.tensor([[5, 6, 7, 8]]), torch.tensor([[5, 6, 7, 30]])):
        model(ids) if name == "gpt2" else model(torch.tensor([[9, 2]]), decoder_input_ids=ids)
    first, second = torch.stack(seen).chunk(2)
    assert torch.equal(first[:, :, :3], second[:, :, :3])
    assert not torch.equal(first[:, :, 3], second[:, :, 3])
