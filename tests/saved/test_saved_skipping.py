"""A model that skips tokens keeps its scorers through every way of building, saving and loading it."""

import copy
import json
from dataclasses import replace

import pytest
import timm
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, load_model, save_file, save_model
from transformers import AutoModel, AutoModelForTokenClassification

import hf_dropaut as hd
from helpers import ROOT, assert_same_tensors
from hf_dropaut.layers import all_layers
from hf_dropaut.patching.patch import add_skipping
from hf_dropaut.saved.learned import save_learned
from hf_dropaut.skipping import SkipConfig, all_tokens, scorers_of
from hf_dropaut.skipping.config import MERGE_METHODS
from zoo import as_if_trained, assert_same_logits, auto_class_of, batch_of, build, config_of, logits

FOURTH = ROOT / "tests/fixtures/format_4"
NAMES = ["bert", "vit", "wrapped-timm-vit"]


def long_batch(name):
    if name != "bert":
        return batch_of(name)
    return {"input_ids": torch.randint(3, 50, (2, 100), generator=torch.Generator().manual_seed(0))}


def as_if_taught(model):
    scorers = scorers_of(model)
    scorers.weight.normal_()
    scorers.use(scorers.skip_config.rates(0.3, [100]))
    return model


def assert_skips_alike(loaded, model, batch):
    assert_same_logits(loaded, model, batch)
    with all_tokens(loaded):
        assert not torch.equal(logits(loaded, batch), logits(model, batch))


@pytest.mark.parametrize("name", NAMES)
def test_scorers_that_have_not_learned_change_nothing(tmp_path, name):
    stock, batch = build(name), long_batch(name)
    stock.save_pretrained(tmp_path)
    config = hd.patch_config(stock.config, skip_tokens=0.25)
    for model in (
        hd.patch_model(copy.deepcopy(stock), hd.DropAutConfig(skip_tokens=0.25)),
        auto_class_of(name).from_pretrained(tmp_path, config=config),
        type(stock).from_pretrained(tmp_path, config=config),
    ):
        assert (scorers_of(model).skip_config.share, scorers_of(model).weight.any()) == (0.25, False)
        assert_same_logits(model, stock, batch)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("has_layers", [True, False])
def test_a_model_skips_alike_after_saving_and_its_export_reads_all_tokens(tmp_path, name, has_layers):
    model, batch = build(name), long_batch(name)
    if has_layers:
        as_if_trained(hd.patch_model(model, skip_tokens=True))
    else:
        add_skipping(model, True)
    as_if_taught(model).save_pretrained(tmp_path / "patched")
    plain = hd.export_plain(model)
    plain.save_pretrained(tmp_path / "run")
    save_learned(tmp_path / "run", model, plain, {})

    for loaded in (hd.load(tmp_path / "patched"), hd.load(tmp_path / "run")):
        assert bool(all_layers(loaded)) == has_layers
        assert_same_tensors(loaded.state_dict(), model.state_dict())
        assert_skips_alike(loaded, model, batch)
    stock = auto_class_of(name).from_pretrained(tmp_path / "run")
    assert plain.state_dict().keys() == stock.state_dict().keys() == build(name).state_dict().keys()
    with all_tokens(model):
        for exported in (plain, stock):
            torch.testing.assert_close(logits(exported, batch), logits(model, batch), rtol=0, atol=1e-5)
    with pytest.raises(Exception, match="import hf_dropaut"):
        model.stock_class.from_pretrained(tmp_path / "patched")


def test_a_native_timm_model_keeps_them_in_its_state_dict(tmp_path):
    model = as_if_taught(hd.patch_model(build("timm-vit"), skip_tokens=True))
    save_model(model, tmp_path / "model.safetensors")
    load_model(loaded := hd.patch_model(build("timm-vit"), skip_tokens=True), tmp_path / "model.safetensors")
    assert_skips_alike(loaded, model, batch_of("timm-vit"))


@pytest.mark.parametrize("order", ["patched first", "added to a new adapter", "added to a loaded adapter"])
def test_an_adapter_holds_its_own_scorers(tmp_path, order):
    stock, batch = build("bert"), long_batch("bert")
    base = copy.deepcopy(stock)
    if order == "patched first":
        hd.patch_model(base, skip_tokens=True)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    if order == "added to a loaded adapter":
        model.save_pretrained(tmp_path)
        model = PeftModel.from_pretrained(copy.deepcopy(stock), tmp_path)
    assert add_skipping(model, True) is scorers_of(model)
    as_if_taught(model).save_pretrained(tmp_path)

    loaded = PeftModel.from_pretrained(hd.patch_model(stock, skip_tokens=True), tmp_path)
    assert_skips_alike(loaded, model, batch)
    with loaded.disable_adapter():
        assert not scorers_of(loaded).skips
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(hd.load(tmp_path / "merged"), batch), logits(model, batch), rtol=0, atol=1e-5)


def assert_predicts(model, path):
    batch = json.loads(path.read_text())
    rates, expected = batch.pop("rates"), torch.tensor(batch.pop("logits"))
    actual = logits(model, {name: torch.tensor(values) for name, values in batch.items()})
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert hd.drop_rates(model) == pytest.approx(rates, abs=1e-6)


def test_format_4_still_skips_as_it_did():
    model = hd.load(FOURTH / "skipping")
    assert_predicts(model, FOURTH / "skipping/expected.json")
    assert_predicts(hd.load(FOURTH / "skipping-export"), FOURTH / "skipping-export/predictions.json")
    assert_predicts(hd.load(FOURTH / "clustering"), FOURTH / "clustering/expected.json")
    base = hd.patch_model(hd.export_plain(model), skip_tokens=True)
    assert_predicts(
        PeftModel.from_pretrained(base, FOURTH / "skipping-adapter"), FOURTH / "skipping-adapter/expected.json"
    )


def test_they_are_not_applied_under_another_head(tmp_path):
    model = as_if_taught(hd.patch_model(build("bert"), skip_tokens=True))
    model.save_pretrained(tmp_path)
    assert not scorers_of(hd.load(tmp_path, num_labels=5, ignore_mismatched_sizes=True)).skips
    for auto in (AutoModel, AutoModelForTokenClassification):
        with pytest.warns(UserWarning, match="will read all tokens"):
            auto.from_pretrained(tmp_path).save_pretrained(tmp_path / "other")
        assert scorers_of(hd.load(tmp_path / "other")) is None


def test_a_model_that_cannot_skip_is_refused_and_left_untouched():
    tagger = build("bert", AutoModelForTokenClassification)
    with pytest.raises(hd.DropAutError, match="cannot skip tokens"):
        hd.patch_model(tagger, skip_tokens=True)
    assert not all_layers(tagger)
    for make in (AutoModelForTokenClassification.from_config, type(tagger)):
        with pytest.raises(hd.DropAutError, match="cannot skip tokens"):
            make(hd.patch_config(config_of("bert"), skip_tokens=True))


@pytest.mark.parametrize("share", [0, 1, -0.2, "half", None, float("nan")])
def test_a_share_out_of_range_is_refused(share):
    with pytest.raises(hd.DropAutError, match="share of the work to skip"):
        hd.DropAutConfig(skip_tokens=share)


@pytest.mark.parametrize("name", ["roberta", "modernbert", "dinov2", "timm"])
def test_a_fitted_model_of_format_4_gives_its_logits_in_each_way_of_joining(name):
    folder = FOURTH / "fitted" / name
    if name == "timm":
        sizes = {"img_size": 12, "patch_size": 2, "embed_dim": 8, "depth": 3, "num_heads": 2, "mlp_ratio": 1}
        model = timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, **sizes).eval()
        add_skipping(model, 0.3)
        load_model(model, folder / "model.safetensors")
    else:
        model = hd.load(folder)
    stored, scorers = load_file(folder / "expected.safetensors"), scorers_of(model)
    batch = {key: value for key, value in stored.items() if not key.startswith("logits")}
    torch.testing.assert_close(logits(model, batch), stored["logits"], rtol=0, atol=1e-5)
    for method in MERGE_METHODS:
        scorers.use(replace(scorers.rates, merge_method=method))
        torch.testing.assert_close(logits(model, batch), stored[f"logits.{method}"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"), [("weight", torch.nan), ("bias", torch.inf), ("keep", -5), ("keep", 2000), ("way", 9)]
)
def test_stored_scorers_with_impossible_values_are_refused(tmp_path, name, value):
    model = as_if_taught(hd.patch_model(build("bert"), skip_tokens=True))
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[f"bert.dropaut_skipping.{name}"][0] = value
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    for load in (lambda: hd.load(tmp_path), lambda: model.load_state_dict(tensors)):
        with pytest.raises(hd.DropAutError, match=f"dropaut_skipping.{name}"):
            load()


@pytest.mark.parametrize("change", [{"floor": 0}, {"blocks": [2, 1]}, {"blocks": None}, {"share": 3}, {"way": "x"}])
def test_stored_settings_with_impossible_values_are_refused(change):
    with pytest.raises(hd.DropAutError, match="damaged"):
        SkipConfig.from_dict(SkipConfig(3, (1, 2), 32, 0.5, True).to_dict() | change)


def test_stored_scorers_of_zeros_skip_nothing():
    model = as_if_taught(hd.patch_model(build("bert"), skip_tokens=True))
    scorers_of(model).weight.zero_()
    with pytest.warns(UserWarning, match="zeros"):
        model.load_state_dict(model.state_dict())
    assert not scorers_of(model).skips


def test_an_attention_that_cannot_skip_loses_no_scorers(tmp_path):
    model = as_if_taught(hd.patch_model(build("bert"), skip_tokens=True))
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="flex_attention"):
        hd.load(tmp_path, attn_implementation="flex_attention").save_pretrained(tmp_path / "again")
    assert_skips_alike(hd.load(tmp_path / "again"), model, long_batch("bert"))


def test_half_precision_rounds_no_keep_rate(tmp_path):
    model = hd.load(FOURTH / "fitted/roberta")
    model.save_pretrained(tmp_path)
    for folder in (FOURTH / "fitted/roberta", tmp_path):
        assert scorers_of(hd.load(folder, dtype=torch.bfloat16)).rates == scorers_of(model).rates


@pytest.mark.parametrize("name", ["skipping", "skipping-export"])
def test_format_5_skips_as_the_model_of_format_4_that_it_was_saved_from(name):
    assert_predicts(hd.load(ROOT / "tests/fixtures/format_5" / name), FOURTH / "skipping/expected.json")
