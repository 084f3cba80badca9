"""`steer` and `patch_model` on models that the table does not know."""

import copy
import json
from collections import Counter

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode

import hf_dropaut as hd
from hf_dropaut.layers import LevelDropout
from hf_dropaut.sites.blocks import find_blocks
from hf_dropaut.sites.finding import all_sites
from tiny import first_tensor, tiny_batch, tiny_model
from zoo import jitter, set_strength

TYPES = {
    "encoders": "bert roberta distilbert albert electra deberta deberta-v2 modernbert mpnet mobilebert longformer "
    "big_bird convbert roformer xlnet xlm fnet squeezebert",
    "decoders": "gpt2 gpt_neo gpt_neox gptj gpt_bigcode opt bloom falcon mpt llama mistral qwen2 qwen3 gemma gemma2 "
    "gemma3_text phi phi3 olmo2 granite cohere stablelm starcoder2",
    "experts": "mixtral qwen2_moe qwen3_moe olmoe deepseek_v3 gpt_oss switch_transformers",
    "state spaces": "mamba mamba2 falcon_mamba jamba rwkv",
    "encoder-decoders": "t5 mt5 bart mbart marian pegasus m2m_100",
    "vision": "vit deit beit dinov2 swin swinv2 convnext convnextv2 resnet regnet segformer poolformer mobilenet_v2",
    "audio": "wav2vec2 hubert wavlm whisper",
    "two towers": "clip chinese_clip",
}
TRANSFORMERS = [name for names in TYPES.values() for name in names.split()]
TIMM = "test_vit test_resnet test_convnext test_efficientnet test_byobnet test_nfnet regnety_002 mobilenetv3_small_050"


def model_and_batch(name):
    if name in TRANSFORMERS:
        return (model := tiny_model(name)), tiny_batch(model)
    model = jitter(timm.create_model(name), 0.02)
    size = 160 if name == "test_vit" else 32
    return model, {"x": torch.randn(4, 3, size, size)}


def steered(model, **options):
    return hd.steer(model, held_out=[None], loss_fn=lambda *_: 1.0, total_steps=100, **options)


def numbers(module):
    return {name: value for name, value in vars(module).items() if isinstance(value, float | tuple)}


def traces(model):
    """All that steering could leave behind."""
    return [
        (path, type(module), len(module._forward_hooks), len(module._forward_pre_hooks), numbers(module))
        for path, module in model.named_modules()
    ]


@pytest.mark.parametrize("name", [*TRANSFORMERS, *TIMM.split()])
def test_steer(name, tmp_path, recwarn):
    model, batch = model_and_batch(name)
    before = first_tensor(model.eval()(**batch))
    marks, keys = traces(model), list(model.state_dict())
    if name in TRANSFORMERS:
        model.save_pretrained(tmp_path / "stock")
    with steered(model) as steering:
        steering.strength = 1
        assert torch.equal(first_tensor(model(**batch)), before)
        assert list(model.state_dict()) == keys
        if name in TRANSFORMERS:
            model.save_pretrained(tmp_path / "steered")
            stock, saved = (tmp_path / "stock", tmp_path / "steered")
            assert json.loads((saved / "config.json").read_text()) == json.loads((stock / "config.json").read_text())
            assert load_file(saved / "model.safetensors").keys() == load_file(stock / "model.safetensors").keys()
        noisy = []
        for hook in steering._dropout().dial._hooks.hooks.values():
            hook.layer.register_forward_hook(
                lambda layer, args, y: noisy.append(layer.site.path + ".") if not torch.equal(args[0], y) else None
            )
        first_tensor(model.train()(**batch)).square().mean().backward()
    blocks = find_blocks(model)
    assert len(blocks) >= (1 if name == "albert" else 2)
    assert [block for block in blocks if not any(f".{block}." in f".{path}" for path in noisy)] == []
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
    assert traces(model) == marks
    assert [str(warning.message) for warning in recwarn if "No place" in str(warning.message)] == []


@pytest.mark.parametrize(
    "name", ["llama", "mixtral", "mamba", "bart", "xlnet", "resnet", "wav2vec2", "whisper", "clip"]
)
def test_patch_model_needs_no_example_and_reloads(name, tmp_path):
    model, batch = model_and_batch(name)
    before = first_tensor(model.eval()(**batch))
    set_strength(hd.patch_model(model, variant="dropaut"), 0.5)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert hd.drop_rates(loaded) == hd.drop_rates(model)
    torch.testing.assert_close(first_tensor(loaded(**batch)), before)
    first_tensor(loaded.train()(**batch)).square().mean().backward()


def dropout_in_a_pass(model, batch):
    """How many times one training pass drops at each rate, by any means."""
    rates = []

    class Functional(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is nn.functional.dropout:
                rates.append(kwargs["p"])
            return function(*args, **(kwargs or {}))

    def note(module, args):
        rates.append(module.rate if isinstance(module, LevelDropout) else vars(module).get("drop_prob", 0))

    with nn.modules.module.register_module_forward_pre_hook(note), Functional():
        model.train()(**batch)
    return Counter(round(rate, 3) for rate in rates if rate)


@pytest.mark.parametrize("name", ["albert", "opt", "stablelm", "mt5", "bart", "swin", "poolformer", "wav2vec2"])
def test_patching_neither_adds_nor_loses_dropout(name):
    """These hold a rate that they do not use, use one in several places, or use it on one branch alone."""
    model, batch = model_and_batch(name)
    for module in model.modules():
        names = [key for key in ("p", "dropout", "drop_prob") if isinstance(vars(module).get(key), float | int)]
        vars(module).update(dict.fromkeys(names, 0.2) | {"layerdrop": 0.0})
        if hasattr(module, "config"):
            module.config.layerdrop = 0.0
    before = dropout_in_a_pass(model, batch)
    assert dropout_in_a_pass(hd.patch_model(model), batch) == before != {}


def test_patch_config_takes_any_type():
    model = tiny_model("llama")
    assert hd.drop_rates(type(model)(hd.patch_config(model.config))) == hd.drop_rates(hd.patch_model(model))


@pytest.mark.parametrize("name", ["bart", "opt", "bloom", "mpt", "electra", "gpt_neox", "beit"])
def test_a_models_own_dropout_is_all_that_it_has_at_strength_0(name):
    config = tiny_model(name).config
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float | int) and "layerdrop" not in key:
            setattr(config, key, 0.0 if "att" in key or "activation" in key else 0.3)
    model = type(tiny_model(name))(config).train()
    batch = tiny_batch(model)

    def output():
        torch.manual_seed(0)
        return first_tensor(model(**batch))

    stock = output()
    with steered(model, kinds={"element": 0.4}) as steering:
        steering.strength = 1
        assert steering.rates["element"] == pytest.approx(0.4)
        assert not torch.equal(output(), stock)
        steering.strength = 0
        assert name == "mpt" or steering.rates["element"] > 0.1
        assert torch.equal(output(), stock)


@pytest.mark.parametrize("name", ["electra", "albert", "mpnet", "mt5", "bloom", "xlnet", "opt", "switch_transformers"])
def test_a_dropped_branch_leaves_the_residual_stream(name):
    model = tiny_model(name).eval()
    for site in all_sites(model):
        if site.kind == "path":
            model.get_submodule(site.path).register_forward_hook(
                lambda _, args, y: (0 * y[0], *y[1:]) if isinstance(y, tuple) else 0 * y
            )
    assert first_tensor(model(**tiny_batch(model))).std(0).max() > 1e-3


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.ones(4, 4)), nn.Parameter(torch.ones(4, 4))


def test_covering_part_of_a_model_is_not_silent():
    model = tiny_model("llama")
    model.model.extra = nn.ModuleList([Odd(), Odd()])
    for apply in (steered, hd.patch_model):
        with pytest.warns(UserWarning, match="No place for dropout was found in model.extra.0, model.extra.1"):
            apply(copy.deepcopy(model))


def test_a_site_that_never_runs_is_reported_and_not_counted(capsys):
    model = tiny_model("llama").train()
    with steered(model) as steering:
        steering.strength = 1
        model.model(**tiny_batch(model))
    assert "Never ran, and not counted: head." in capsys.readouterr().out.splitlines()[-1]
    assert ["element", "4"] in [line.split()[:2] for line in steering.summary().splitlines()]
