"""Files in every released format still open, whole. Never regenerate a fixture: add a folder for a new format."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from helpers import ROOT, assert_same_tensors, train, weights_of
from zoo import logits

FORMATS = sorted((ROOT / "tests/fixtures").glob("format_*"))


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["steered", "paper"])
def test_a_saved_model_predicts_as_it_did(folder, name):
    model = AutoModelForSequenceClassification.from_pretrained(folder / name)
    expected = json.loads((folder / name / "expected.json").read_text())
    assert_same_tensors(model.state_dict(), weights_of(folder / name))
    actual = logits(model, {"input_ids": torch.tensor(expected["input_ids"])})
    torch.testing.assert_close(actual, torch.tensor(expected["logits"]), rtol=0, atol=1e-5)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_saved_checkpoint_resumes(folder, tmp_path):
    checkpoint = shutil.copytree(folder / "checkpoint-5", tmp_path / "checkpoint-5")
    results = train(tmp_path, "--recipe", folder / "recipe.yaml", "--resume_from_checkpoint", "latest")
    before = json.loads((checkpoint / "progress.json").read_text())["progress"]["losses"]
    after = json.loads((tmp_path / "history.json").read_text())["losses"]
    assert (results["run"]["steps"], after[:1]) == (10, before)
    optimizer = torch.load(tmp_path / "checkpoint-10/optimizer.bin", weights_only=True)
    assert {int(state["step"]) for state in optimizer["state"].values()} == {10}
