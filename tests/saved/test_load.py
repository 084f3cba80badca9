"""`hd.load` gives back all that was learned for a folder's weights, and nothing that was learned for others."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModel

import hf_dropaut as hd
from helpers import ROOT, assert_same_tensors
from hf_dropaut.layers import all_layers, named_layers
from hf_dropaut.saved.learned import LEARNED_FILE, save_learned
from zoo import as_if_trained, assert_same_logits, auto_class_of, batch_of, build

FIXTURES = ROOT / "tests/fixtures"


def exported(folder, name="bert", vectors=True, **options):
    """Write a patched model as a run does: stock, with dropaut.safetensors beside it."""
    model = as_if_trained(hd.patch_model(build(name), **options), vectors=vectors)
    if vectors:
        named_layers(model)["head"].scale[:3] = 0  # which no division could undo
    plain = hd.export_plain(model)
    plain.save_pretrained(folder)
    save_learned(folder, model, plain, {})
    return model


@pytest.mark.parametrize("name", ["bert", "vit", "swin", "wrapped-timm-vit", "paper_mlp"])
def test_a_run_comes_back_with_its_networks_and_vectors(tmp_path, name):
    model = exported(tmp_path, name, variant="bottleneck")
    loaded = hd.load(tmp_path)
    assert (type(loaded), {module.training for module in loaded.modules()}) == (type(model), {False})
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    assert_same_logits(loaded, model, batch_of(name))
    assert type(auto_class_of(name).from_pretrained(tmp_path)) is model.stock_class


@pytest.mark.parametrize("auto", [None, AutoModel])
@pytest.mark.parametrize("is_patched", [False, True])
def test_a_saved_model_comes_back_in_its_own_class(tmp_path, auto, is_patched):
    model = build("bert", auto)
    if is_patched:
        as_if_trained(hd.patch_model(model, scaling="test"))
    model.save_pretrained(tmp_path)
    loaded = hd.load(str(tmp_path))
    assert type(loaded) is type(model)
    assert_same_tensors(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("vectors", [False, True])
def test_nothing_is_applied_to_other_weights(tmp_path, vectors):
    exported(tmp_path, vectors=vectors, variant="dropaut", sites="head")
    tuned = auto_class_of("bert").from_pretrained(tmp_path)
    tuned.bert.encoder.layer[0].output.dense.bias.data[0] += 1e-4
    tuned.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="written for other weights"):
        assert_same_tensors(hd.load(tmp_path).state_dict(), tuned.state_dict())


def test_the_same_weights_in_other_shards_are_recognised(tmp_path):
    model = exported(tmp_path / "first")
    hd.export_plain(model).save_pretrained(tmp_path / "second", max_shard_size="20KB")
    shutil.copy(tmp_path / "first" / LEARNED_FILE, tmp_path / "second")
    assert_same_tensors(hd.load(tmp_path / "second").state_dict(), model.state_dict())


def test_format_3_is_checked_by_its_ledger(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_3/run", tmp_path / "run")
    assert torch.equal(named_layers(hd.load(folder))["head"].scale, load_file(folder / LEARNED_FILE)["head.scale"])
    tuned = auto_class_of("paper_mlp").from_pretrained(folder)
    tuned.first.bias.data += 1  # no vector was folded into it
    tuned.save_pretrained(folder)
    with pytest.warns(UserWarning, match="written for other weights"):
        assert not all_layers(hd.load(folder))


def test_it_takes_the_options_of_from_pretrained(tmp_path):
    model = exported(tmp_path / "inner")
    loaded = hd.load(tmp_path, subfolder="inner", dtype=torch.bfloat16, classifier_dropout=0.45)
    assert loaded.dtype == torch.bfloat16
    assert hd.drop_rates(loaded) == pytest.approx(hd.drop_rates(model) | {"head": 0.45})
    assert torch.equal(named_layers(loaded)["head"].scale, named_layers(model)["head"].scale)


def test_what_cannot_be_loaded_is_explained(tmp_path):
    with pytest.raises(hd.DropAutError, match="no such folder"):
        hd.load(tmp_path / "absent")
    get_peft_model(build("bert"), LoraConfig()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(hd.DropAutError, match="PeftModel.from_pretrained"):
        hd.load(tmp_path / "adapter")
    build("bert").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["MyTagger"]}))
    with pytest.raises(hd.DropAutError, match="MyTagger.from_pretrained"):
        hd.load(tmp_path)
