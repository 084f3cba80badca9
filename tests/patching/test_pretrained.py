"""Real pretrained models. They are downloaded (about 900 MB), so these run only with HF_DROPAUT_PRETRAINED=1."""

import os

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageClassification, AutoModelForMaskedLM, AutoTokenizer, pipeline

import hf_dropaut as hd
from helpers import assert_same_tensors, train
from hf_dropaut.cli.storage.folders import load_with_sites
from hf_dropaut.layers import named_layers
from zoo import logits

pytestmark = pytest.mark.skipif(not os.environ.get("HF_DROPAUT_PRETRAINED"), reason="set HF_DROPAUT_PRETRAINED=1")
BERT, VIT = "google-bert/bert-base-uncased", "google/vit-base-patch16-224"
TEXTS = ["Paris is the capital of [MASK].", "A [MASK] film."]


@pytest.mark.parametrize(
    ("name", "auto", "sites"), [(BERT, AutoModelForMaskedLM, 26), (VIT, AutoModelForImageClassification, 26)]
)
def test_patching_and_reloading_leave_outputs_unchanged(tmp_path, name, auto, sites):
    if name == BERT:
        batch = AutoTokenizer.from_pretrained(BERT)(TEXTS, padding=True, return_tensors="pt")
    else:
        batch = {"pixel_values": torch.randn(1, 3, 224, 224)}
    model = auto.from_pretrained(name)
    expected = logits(model, batch)

    hd.patch_model(model).save_pretrained(tmp_path)
    reloaded = auto.from_pretrained(tmp_path)
    assert_same_tensors(model.state_dict(), reloaded.state_dict())
    from_config = auto.from_pretrained(name, config=hd.patch_config(AutoConfig.from_pretrained(name)))
    assert torch.equal(logits(model, batch), expected)
    for loaded in (reloaded, from_config):
        assert len(named_layers(loaded)) == sites
        torch.testing.assert_close(logits(loaded, batch), expected, rtol=0, atol=1e-4)


def test_paper_mode_warns_that_it_changes_pretrained_outputs():
    fill = pipeline("fill-mask", model=BERT)
    before = fill(TEXTS[0])[0]
    assert before["token_str"] == "france"
    with pytest.warns(UserWarning, match="changes this pretrained model's outputs"):
        hd.patch_model(fill.model, hd.DropAutConfig.paper())
    assert fill(TEXTS[0])[0]["score"] != pytest.approx(before["score"], abs=0.01)


def test_a_timm_checkpoint_trains_and_reloads(tmp_path):
    flags = ("--max_train_samples", 20, "--max_eval_samples", 10, "--max_steps", 2, "--mc_samples", 0)
    results = train(
        tmp_path, "--model_name_or_path", "timm/resnet18.a1_in1k", "--dataset_name", "sklearn:digits", *flags
    )
    classify = pipeline("image-classification", model=str(tmp_path))
    assert hd.drop_rates(load_with_sites(str(tmp_path))[1]).keys() == results["drop_rates"].keys()
    assert classify(Image.new("RGB", (8, 8)))[0]["label"] in "0123456789"
