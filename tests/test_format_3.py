"""What format 3 stored during a run goes on to the result that its own release reached."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import hf_dropaut as hd
from helpers import ROOT, cli, train
from hf_dropaut.cli.comparison import runs
from hf_dropaut.cli.training.checkpoints import Checkpoints
from tiny_trainer import rows, trainer_of

THIRD = ROOT / "tests/fixtures/format_3"


def test_a_checkpoint_resumes_with_its_head_start(tmp_path, monkeypatch):
    monkeypatch.chdir(THIRD / "half-run")
    shutil.copytree("checkpoint-15", tmp_path / "checkpoint-15")
    results = train(tmp_path, "--recipe", "saved-recipe.yaml", "--resume_from_checkpoint", "latest")
    finished = json.loads((THIRD / "half-run/finished.json").read_text())
    assert {name: results[name] for name in finished} == pytest.approx(finished, abs=0.02)
    assert "a linear probe of 160 training rows" in (tmp_path / "README.md").read_text()


def test_an_adapter_resumes_with_its_mean(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(THIRD / "average/base")
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["v_proj", "down_proj"]))
    parts = {"train_dataset": rows(16, writes=True), "eval_dataset": rows(96, 1, writes=True)}
    options = {"lr_scheduler_type": "constant", "learning_rate": 3e-2, "save_strategy": "steps", "use_cpu": True}
    trainer = trainer_of(tmp_path, model, parts=parts, **options)
    hd.steer(trainer)
    trainer.train(str(THIRD / "average/checkpoint-24"))
    torch.testing.assert_close(
        get_peft_model_state_dict(model), load_file(THIRD / "average/finished.safetensors"), atol=1e-3, rtol=0
    )
    mean = load_file(tmp_path / "checkpoint-40/hf_dropaut_average.safetensors")
    expected = load_file(THIRD / "average/finished-mean.safetensors")
    torch.testing.assert_close({name: mean[name] for name in expected}, expected, atol=1e-3, rtol=0)


def test_a_steering_state_goes_on():
    state = json.loads((THIRD / "steering.json").read_text())
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2))
    options = {"loss_fn": lambda _, loss: loss, "total_steps": 100, "epochs": 20}
    with hd.steer(model, held_out=[1.0, 1.1, 0.9], **options) as steering:
        steering.load_state_dict(state)
        assert steering.strength == state["rule"]["strength"] > 0
        for _ in range(20):
            steering.step(0.2)
    assert [reading.to_dict() for reading in steering.history[: len(state["history"])]] == state["history"]
    assert (steering.history[-1].step, steering.strength) == (49, 1)


def test_a_comparisons_runs_are_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(THIRD / "half-run")
    monkeypatch.setattr(runs, "run_one", lambda *_, **__: pytest.fail("a finished run was trained again"))
    shutil.copytree(THIRD / "comparison", tmp_path, dirs_exist_ok=True)
    flags = ("--model_name_or_path", "base", "--train_file", "topics.csv", "--max_length", 12, "--max_steps", 4)
    assert cli("compare", *flags, "--seeds", 1, "--output_dir", tmp_path) == 0
    assert "| default | 10.00 |" in (tmp_path / "comparison.md").read_text()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_the_best_weights_are_not_left_mapped_from_their_checkpoint(tmp_path):
    """Windows could not remove it."""
    checkpoint = shutil.copytree(THIRD / "half-run/checkpoint-15", tmp_path / "checkpoint-15")
    accelerator = SimpleNamespace(process_index=0, load_state=lambda _: None)
    weights = Checkpoints(accelerator, tmp_path, {}, 1).load(checkpoint)
    assert weights
    assert str(checkpoint) not in Path("/proc/self/maps").read_text()
