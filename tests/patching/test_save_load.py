import json
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BertForSequenceClassification,
    BertModel,
    BertPreTrainedModel,
)

import hf_dropaut as hd
from helpers import assert_same_tensors, python, weights_of
from hf_dropaut.layers import named_layers
from hf_dropaut.patching.record import FORMAT_VERSION
from zoo import WRAPPED, as_if_trained, auto_class_of, batch_of, build, config_of, jitter, logits

load = AutoModelForSequenceClassification.from_pretrained


def saved(folder, name="bert", vectors=True, **options):
    model = as_if_trained(hd.patch_model(build(name), **options), vectors=vectors)
    model.save_pretrained(folder)
    return model


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_a_newer_format_is_refused(tmp_path):
    saved(tmp_path)
    edit_config(tmp_path, lambda config: config["dropaut"].update(format_version=FORMAT_VERSION + 1))
    with pytest.raises(hd.DropAutError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        load(tmp_path)


@pytest.mark.parametrize("lost", ["layer.1.output.dropout.dropaut.level", "dropaut", "classifier.bias", "query.weight"])
def test_a_missing_tensor_is_an_error(tmp_path, lost):
    saved(tmp_path)
    save_file({k: v.clone() for k, v in weights_of(tmp_path).items() if lost not in k}, tmp_path / "model.safetensors")
    for loader in (
        load,
        lambda path: BertForSequenceClassification.from_pretrained(path, config=AutoConfig.from_pretrained(path)),
    ):
        with pytest.raises(hd.DropAutError, match="Tensors are missing"):
            loader(tmp_path)


@pytest.mark.parametrize(
    "name", ["bert", "vit", "gpt2", "t5", "swin", "distilbert", "modernbert", "wrapped-timm-resnet"]
)
@pytest.mark.parametrize("options", [{}, {"vectors": False, "scaling": "test"}])
def test_the_stock_class_refuses_a_model_that_it_would_misread(tmp_path, name, options):
    model = saved(tmp_path, name, **options)
    with pytest.raises(Exception, match="import hf_dropaut"):
        model.stock_class.from_pretrained(tmp_path)
    assert "import hf_dropaut" not in str(vars(auto_class_of(name).from_pretrained(tmp_path).config))


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_the_stock_class_may_read_a_model_whose_inference_is_the_identity(tmp_path, name):
    model = saved(tmp_path, name, vectors=False)
    assert torch.equal(
        logits(model.stock_class.from_pretrained(tmp_path), batch_of(name)), logits(model, batch_of(name))
    )


class CustomHead(BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.classifier = BertModel(config), nn.Linear(config.hidden_size, 2)
        self.post_init()

    def forward(self, **inputs):
        return self.classifier(self.bert(**inputs).last_hidden_state[:, 0])


@pytest.mark.parametrize("cls", [BertForSequenceClassification, CustomHead])
def test_a_named_class_loads_whole_with_the_saved_config(tmp_path, cls):
    model = as_if_trained(hd.patch_model(cls(config_of("bert")).eval()))
    model.save_pretrained(tmp_path)
    loaded = cls.from_pretrained(tmp_path, config=AutoConfig.from_pretrained(tmp_path))
    assert torch.equal(logits(loaded, batch_of("bert")), logits(model, batch_of("bert")))


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        ({"scaling": "test"}, {"variant": "dropaut"}, "saved with scaling='test'"),
        ({"variant": "dropaut"}, {"scaling": "test"}, "saved with scaling='train'"),
        ({"scaling": "test"}, {"scaling": "test", "constraint": (0, 0.2)}, r"constraint=\(0, 0.8\)"),
        ({}, {"sites": "head"}, "sites that this config lacks"),
        ({"sites": "head"}, {}, "Tensors are missing"),
    ],
)
def test_other_settings_cannot_misread_a_checkpoint(tmp_path, then, now, message):
    model = saved(tmp_path, **then)
    with pytest.raises(hd.DropAutError, match=message):
        load(tmp_path, config=hd.patch_config(config_of("bert"), **now))
    with pytest.raises((hd.DropAutError, RuntimeError)):
        hd.patch_model(build("bert"), **now).load_state_dict(model.state_dict())


def test_a_stored_gate_keeps_the_floor_that_was_the_default():
    then = jitter(hd.DropAut(8, rate=0.01, scaling="test", constraint=(0.01, 0.8)), 2).eval()
    now, x = hd.DropAut(8, scaling="test").eval(), torch.randn(50, 8)
    now.load_state_dict(then.state_dict())
    assert now.drop_rate(x).min().item() == pytest.approx(0.01)
    assert torch.equal(now(x), then(x))


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_a_new_number_of_labels(tmp_path, name):
    model = saved(tmp_path, name)
    loaded = auto_class_of(name).from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert logits(loaded, batch_of(name)).shape == (4, 5)
    assert 0 < loaded.classifier.weight.abs().max() < 0.2
    assert hd.drop_rates(loaded) == hd.drop_rates(model)
    assert not any(layer.scaled for layer in named_layers(loaded).values())


@pytest.mark.parametrize("options", [{}, {"rate": 0.3}, {"variant": "fixed"}, {"variant": "dropaut"}])
@pytest.mark.parametrize("rate", [0.0, 0.1, 0.85])  # 0.1 is the one in the stored config
def test_a_rate_given_on_loading_replaces_the_stored_ones_that_it_rules(tmp_path, options, rate):
    stored = hd.drop_rates(saved(tmp_path / "first", "distilbert", **options))
    expected = stored | dict.fromkeys(["embeddings", "blocks.0.mlp", "blocks.1.mlp"], rate)
    loaded = load(tmp_path / "first", dropout=rate)
    assert hd.drop_rates(loaded) == pytest.approx(expected)
    loaded.save_pretrained(tmp_path / "second")
    again = load(tmp_path / "second")
    assert hd.drop_rates(again) == pytest.approx(expected)
    assert named_layers(again)["embeddings"].own_rate == rate  # which steering starts from


@pytest.mark.parametrize(
    ("name", "field", "value", "site"),
    [
        ("bert", "classifier_dropout", 0.4, "head"),
        ("modernbert", "attention_dropout", 0.4, "blocks.1.attention"),  # has no module at a rate of 0
        ("dinov2", "drop_path_rate", 0.4, "blocks.1.mlp.path"),
        ("wrapped-timm-vit", "model_args", WRAPPED["wrapped-timm-vit"]["model_args"] | {"drop_rate": 0.4}, "head"),
    ],
)
def test_a_rate_set_on_the_loaded_config_is_obeyed(tmp_path, name, field, value, site):
    stored = hd.drop_rates(saved(tmp_path, name))
    config = AutoConfig.from_pretrained(tmp_path)
    setattr(config, field, value)
    rates = hd.drop_rates(auto_class_of(name).from_pretrained(tmp_path, config=config))
    assert (rates[site], rates["embeddings"]) == pytest.approx((0.4, stored["embeddings"]))


def test_a_head_is_added_to_a_patched_backbone(tmp_path):
    backbone = as_if_trained(hd.patch_model(build("bert", AutoModel), variant="bottleneck"))
    backbone.save_pretrained(tmp_path)
    model = AutoModelForTokenClassification.from_pretrained(tmp_path)
    assert hd.drop_rates(model) == pytest.approx(hd.drop_rates(backbone) | {"head": 0.1})
    head = named_layers(model)["head"]
    assert not head.weight.any()
    assert 0 < head.hidden_weight.abs().max() < 1


def test_the_backbone_of_a_patched_classifier_saves_on_its_own(tmp_path):
    model = as_if_trained(hd.patch_model(build("bert")))
    model.bert.save_pretrained(tmp_path)
    assert_same_tensors(AutoModel.from_pretrained(tmp_path).state_dict(), model.bert.state_dict())


def test_paper_mode_stays_frozen_after_loading(tmp_path):
    saved(tmp_path, mode="paper", scaling="test")
    assert not any(p.requires_grad for layer in named_layers(load(tmp_path)).values() for p in layer.parameters())


def test_levels_load_in_fp32_into_a_bf16_model(tmp_path):
    model = saved(tmp_path)
    assert hd.drop_rates(load(tmp_path, dtype=torch.bfloat16)) == hd.drop_rates(model)


def test_shards_and_a_second_save(tmp_path):
    model = saved(tmp_path / "first", scaling="test")
    load(tmp_path / "first").save_pretrained(tmp_path / "second", max_shard_size="40KB")
    assert_same_tensors(load(tmp_path / "second").state_dict(), model.state_dict())
    assert str(tmp_path) not in (tmp_path / "second" / "config.json").read_text()


def test_in_a_fresh_process(tmp_path):
    """Loading fails loudly before the import and works after it. The import stays light, and unpickling works."""
    model = saved(tmp_path, vectors=False)
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    script = f"""
import pickle, sys, transformers
try:
    transformers.AutoModel.from_pretrained({str(tmp_path)!r})
except ValueError as error:
    print("refused:", "hf_dropaut" in str(error))
import hf_dropaut
print([name for name in ("datasets", "evaluate", "timm", "matplotlib") if name in sys.modules])
print(len(hf_dropaut.drop_rates(pickle.load(open({str(tmp_path / "model.pickle")!r}, "rb")))))
print(len(hf_dropaut.drop_rates(transformers.AutoModel.from_pretrained({str(tmp_path)!r}))))
"""
    assert python("-c", script).stdout.splitlines() == ["refused: True", "[]", "7", "6"]
