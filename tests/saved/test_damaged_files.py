"""A dropaut.safetensors is whole, or is refused by name. Formats 3 and 4 have no checksum of their own content."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hf_dropaut as hd
from helpers import ROOT, assert_same_tensors
from hf_dropaut.saved.learned import LEARNED_FILE, save_learned
from zoo import as_if_trained, build

WEIGHT, SCALE, LEVEL = (f"patched.classifier.{name}" for name in ("weight", "dropaut.scale", "dropaut.level"))
DAMAGE = {
    "all zeroed": lambda tensors, saved: [tensor.zero_() for tensor in tensors.values()],
    "head zeroed": lambda tensors, saved: tensors[WEIGHT].zero_(),
    "one row of the head": lambda tensors, saved: tensors[WEIGHT][-1].mul_(1.01),
    "vector changed": lambda tensors, saved: tensors[SCALE].mul_(0.9),
    "head missing": lambda tensors, saved: tensors.pop(WEIGHT),
    "vector missing": lambda tensors, saved: tensors.pop(SCALE),
    "vector misshapen": lambda tensors, saved: tensors.update({SCALE: torch.ones(3)}),
    "NaN": lambda tensors, saved: tensors[LEVEL].fill_(torch.nan),
    "a tensor too many": lambda tensors, saved: tensors.update({"patched.nowhere.level": torch.ones(1)}),
    "nothing listed as folded": lambda tensors, saved: saved.update(folded=[]) or tensors.pop(WEIGHT),
    "site unlisted": lambda tensors, saved: saved["record"]["sites"].pop(),
    "record missing": lambda tensors, saved: saved.pop("record"),
    "metadata missing": lambda tensors, saved: saved.clear(),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    model = as_if_trained(hd.patch_model(build("vit"), variant="dropaut"))
    plain = hd.export_plain(model)
    plain.save_pretrained(folder)
    save_learned(folder, model, plain, {})
    fixtures = ROOT / "tests/fixtures"
    return {"new": folder, "4": fixtures / "format_4/skipping-export", "3": fixtures / "format_3/run"}


def edited(source, target, edit):
    path = shutil.copytree(source, target) / LEARNED_FILE
    with safe_open(source / LEARNED_FILE, "pt") as file:
        saved = json.loads(file.metadata()["hf_dropaut"])
    tensors = {key: tensor.clone() for key, tensor in load_file(source / LEARNED_FILE).items()}
    edit(tensors, saved)
    save_file(tensors, path, {"hf_dropaut": json.dumps(saved)} if saved else None)
    return target


@pytest.mark.parametrize("version", ["new", "4", "3"])
def test_damage_is_refused_by_name(originals, tmp_path, version):
    for name, damage in DAMAGE.items():
        if (version, name) == ("3", "nothing listed as folded"):  # its checksum of those weights tells
            continue
        folder = edited(originals[version], tmp_path / name, damage)
        with pytest.raises(hd.DropAutError, match=f"{name}.{LEARNED_FILE} cannot be loaded"):
            hd.load(folder)


@pytest.mark.parametrize("version", ["new", "4", "3"])
def test_a_file_that_is_written_again_or_read_in_half_precision_is_no_damage(originals, tmp_path, version):
    folder = edited(originals[version], tmp_path / "run", lambda tensors, saved: None)
    assert_same_tensors(hd.load(folder).state_dict(), hd.load(originals[version]).state_dict())
    for dtype in (torch.bfloat16, torch.float16) if version != "3" else ():
        assert hd.drop_rates(hd.load(folder, dtype=dtype)) == hd.drop_rates(hd.load(folder))


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors, saved: tensors[LEVEL].add_(0.1),
        lambda tensors, saved: saved["record"]["sites"][-1].update(side="output"),
        lambda tensors, saved: saved.update(weights_checksum="0"),
    ],
    ids=["level", "record", "checksum"],
)
def test_the_checksum_notices_what_no_folding_could(originals, tmp_path, edit):
    with pytest.raises(hd.DropAutError, match="does not match its checksum"):
        hd.load(edited(originals["new"], tmp_path / "run", edit))


def test_a_model_with_fewer_blocks_stays_stock_and_says_so(originals):
    with pytest.warns(UserWarning, match="written for other weights"):
        assert not hasattr(hd.load(originals["new"], num_hidden_layers=1).config, "dropaut")


def test_a_vector_is_not_applied_twice_to_an_offloaded_head(originals, tmp_path):
    with pytest.raises(hd.DropAutError, match="offloaded"):
        hd.load(originals["new"], device_map={"vit": "cpu", "classifier": "disk"}, offload_folder=tmp_path)
