"""What format 4 stored during a run that skips tokens goes on from where it stopped."""

import json
import shutil

import pytest
import torch

import hf_dropaut as hd
from helpers import ROOT, train

FOURTH = ROOT / "tests/fixtures/format_4"


def test_a_checkpoint_resumes_with_its_token_scorers(tmp_path, monkeypatch):
    monkeypatch.chdir(FOURTH / "half-run")
    shutil.copytree("checkpoint-16", tmp_path / "checkpoint-16")
    results = train(tmp_path, "--recipe", "saved-recipe.yaml", "--resume_from_checkpoint", "latest")
    for name, value in json.loads((FOURTH / "half-run/finished.json").read_text()).items():
        found = {key: results[name][key] for key in value} if isinstance(value, dict) else results[name]
        assert found == pytest.approx(value, abs=0.02)


def test_a_steering_state_skips_in_its_next_step():
    state = json.loads((FOURTH / "steering.json").read_text())
    model, widths = hd.export_plain(hd.load(FOURTH / "skipping")).train(), []
    last = model.bert.encoder.layer[-1].intermediate
    last.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    batch = {"input_ids": torch.randint(3, 12, (4, 64)), "labels": torch.arange(4) % 2}
    with hd.steer(model, held_out=[batch], total_steps=20, skip_tokens=0.2, calibrate=False) as steering:
        steering.load_state_dict(state)
        assert steering.state_dict()["tensors"] == state["tensors"]
        widths.clear()
        model(**batch)
        assert widths == [38]
