"""Files in every released format still open, whole. Never regenerate a fixture: add a folder for a new format."""

import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, load_model
from torch import nn
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, Trainer, TrainingArguments

import hf_dropaut as hd
from helpers import ROOT, assert_same_tensors, cli, train, weights_of
from hf_dropaut.cli.comparison import runs
from hf_dropaut.layers import all_layers
from hf_dropaut.sites import table
from zoo import as_if_trained, assert_same_logits, auto_class_of, batch_of, build, config_of, logits

FIXTURES = ROOT / "tests/fixtures"
FIRST = FIXTURES / "format_1"
SECOND = FIXTURES / "format_2"
MODELS = [path.parent for path in sorted(FIXTURES.glob("*/*/config.json")) if (path.parent / "expected.json").exists()]
SITES = json.loads((FIRST / "sites.json").read_text())


def assert_as_expected(model, folder, tolerance=1e-5):
    expected = json.loads((folder / "expected.json").read_text())
    rates, scores = expected.pop("rates", {}), torch.tensor(expected.pop("logits"))
    actual = logits(model.eval(), {name: torch.tensor(value) for name, value in expected.items()})
    torch.testing.assert_close(actual, scores, rtol=0, atol=tolerance)
    assert {site: hd.drop_rates(model)[site] for site in rates} == pytest.approx(rates, abs=tolerance)


def assert_holds(state, saved):
    assert_same_tensors({name: state[name] for name in saved}, saved)


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_saved_model_predicts_as_it_did_and_saves_again(folder, tmp_path):
    is_image = "pixel_values" in (folder / "expected.json").read_text()
    auto = AutoModelForImageClassification if is_image else AutoModelForSequenceClassification
    auto.from_pretrained(folder).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dropaut"]["format_version"] == 5
    for model in map(auto.from_pretrained, (folder, tmp_path)):
        assert_same_tensors(model.state_dict(), weights_of(folder))
        assert_as_expected(model, folder)


@pytest.mark.parametrize("name", [name for name in SITES if not name.startswith("timm")])
def test_version_1_has_the_sites_that_it_had(name, monkeypatch):
    config = hd.patch_config(config_of(name))
    config.dropaut = json.loads((FIRST / "bert/config.json").read_text())["dropaut"]
    for key in table.ROWS:
        monkeypatch.setitem(table.ROWS, key, table.Row((), ()))
    model = auto_class_of(name).from_config(config)
    paths = {module: path for path, module in model.named_modules()}
    assert {site: [paths[layer], layer.width] for site, layer in all_layers(model).items()} == SITES[name]


def test_a_new_default_site_leaves_saved_models_alone(tmp_path, monkeypatch):
    model = as_if_trained(hd.patch_model(build("bert")))
    model.save_pretrained(tmp_path)
    row, new = table.ROWS["bert"], table.Rule("new", before="pooler.dense")
    monkeypatch.setitem(table.ROWS, "bert", replace(row, backbone=(new, *row.backbone)))
    assert "new" in hd.drop_rates(hd.patch_model(build("bert")))
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert hd.drop_rates(loaded) == hd.drop_rates(model)
    assert_same_logits(loaded, model, batch_of("bert"))


def test_an_adapter_loads_whole():
    base = AutoModelForSequenceClassification.from_pretrained(FIRST / "adapter/base")
    model = PeftModel.from_pretrained(hd.patch_model(base, scaling="test"), FIRST / "adapter")
    assert_holds(get_peft_model_state_dict(model), load_file(FIRST / "adapter/adapter_model.safetensors"))
    assert_as_expected(model, FIRST / "adapter")


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(4, 5), nn.Linear(5, 6), nn.Linear(6, 2)
        self.drop, self.by_hand = nn.Dropout(0.3), nn.Identity()

    def forward(self, x):
        return self.out(self.by_hand(self.drop(self.second(self.drop(self.first(x))))))


def plain_module():
    model = hd.patch_model(Shared(), example_inputs=torch.ones(2, 4))
    model.by_hand = hd.BottleneckDropAut(6, scaling="test")
    return model


def timm_model():
    sizes = {"img_size": 4, "patch_size": 2, "embed_dim": 4, "depth": 1, "num_heads": 1, "num_classes": 2}
    return hd.patch_model(timm.create_model("vit_tiny_patch16_224", **sizes))


@pytest.mark.parametrize(("name", "make"), [("module", plain_module), ("timm", timm_model)])
def test_a_state_dict_loads_whole(name, make):
    load_model(model := make(), FIRST / name / "model.safetensors")
    assert_holds(model.state_dict(), weights_of(FIRST / name))
    assert_as_expected(model, FIRST / name)


@pytest.mark.parametrize(
    ("checkpoint", "recipe"),
    [
        (FIRST / "half-run/checkpoint-13", "saved-recipe.yaml"),
        (FIRST / "half-run/checkpoint-13", "recipe.yaml"),
        (SECOND / "half-run/checkpoint-63", "saved-recipe.yaml"),
        (SECOND / "gain/checkpoint-7", "saved-recipe.yaml"),
    ],
    ids=["1", "1 as typed", "2", "2 with gain"],
)
def test_a_half_finished_run_goes_on(tmp_path, checkpoint, recipe):
    shutil.copytree(checkpoint, tmp_path / checkpoint.name)
    results = train(tmp_path, "--recipe", checkpoint.parent / recipe, "--resume_from_checkpoint", "latest")
    saved = json.loads((checkpoint / "progress.json").read_text())["progress"]
    before = saved.get("steering", {}).get("history") or saved["losses"]
    after = json.loads((tmp_path / "history.json").read_text())["losses"]
    assert after[: len(before)] == before
    assert after[-1]["step"] == results["run"]["steps"] > saved["step"]
    figure = "strength" if before[-1].get("strength") else "drop_rate"
    assert after[len(before)][figure] == pytest.approx(before[-1][figure], abs=0.2)
    optimizer = torch.load(tmp_path / f"checkpoint-{after[-1]['step']}/optimizer.bin", weights_only=True)
    assert {int(state["step"]) for state in optimizer["state"].values()} == {after[-1]["step"]}


@pytest.mark.parametrize(
    ("checkpoint", "is_patched", "count", "steps"),
    [
        (FIRST / "trainer/checkpoint-8", True, 32, 20),
        (SECOND / "callback/checkpoint-62", True, 16, 80),
        (SECOND / "trainer/checkpoint-62", False, 16, 80),
    ],
    ids=["1", "2 from the callback", "2"],
)
def test_a_trainers_checkpoint_goes_on(tmp_path, checkpoint, is_patched, count, steps):
    rows = [{"input_ids": torch.tensor([1, 3 + i % 9, 3 + i % 7, 2]), "labels": i % 2} for i in range(56)]
    model = AutoModelForSequenceClassification.from_pretrained(FIRST / "adapter/base")
    arguments = TrainingArguments(tmp_path, max_steps=steps, learning_rate=0.01, use_cpu=True)
    trainer = Trainer(hd.patch_model(model) if is_patched else model, arguments, None, rows[:count], rows[32:])
    steering = hd.steer(trainer)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {steps}
    saved = json.loads((checkpoint / "trainer_state.json").read_text())["stateful_callbacks"]
    before = saved.get("hf_dropaut", {}).get("history", [])
    assert [reading.to_dict() for reading in steering.history[: len(before)]] == before
    assert steering.history[-1].step == steps
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / f"checkpoint-{steps}")
    assert loaded.state_dict().keys() >= weights_of(checkpoint).keys()


def test_a_steering_state_goes_on_from_its_strength():
    state = json.loads((SECOND / "steering.json").read_text())
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2))
    with hd.steer(model, held_out=[1.0, 1.1, 0.9], loss_fn=lambda _, loss: loss, total_steps=100) as steering:
        steering.load_state_dict(state)
        assert steering.strength == pytest.approx(0.784, abs=1e-3)
        for _ in range(20):
            steering.step(0.1)
    assert [reading.to_dict() for reading in steering.history[: len(state["history"])]] == state["history"]
    assert (steering.history[-1].step, steering.strength) == (48, 1)


def test_an_adapter_of_version_2_loads_whole():
    base = AutoModelForSequenceClassification.from_pretrained(FIRST / "adapter/base")
    model = PeftModel.from_pretrained(hd.patch_model(base, variant="dropaut"), SECOND / "adapter")
    assert_holds(get_peft_model_state_dict(model), load_file(SECOND / "adapter/adapter_model.safetensors"))
    assert_as_expected(model, SECOND / "adapter")


def test_an_adapter_with_the_default_network_of_version_1_loads_whole(tmp_path):
    first = get_peft_model(
        hd.patch_model(build("bert"), variant="dropaut", kinds="element"), LoraConfig(task_type="SEQ_CLS")
    )
    as_if_trained(first, vectors=False).save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(hd.patch_model(build("bert")), tmp_path)
    assert_holds(get_peft_model_state_dict(model), load_file(tmp_path / "adapter_model.safetensors"))


def test_a_comparisons_runs_are_reused(tmp_path, monkeypatch):
    shutil.copytree(FIRST / "comparison", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(runs, "run_one", lambda *_, **__: pytest.fail("a finished run was trained again"))
    flags = ("--recipe", FIRST / "half-run/recipe.yaml", "--methods", "fixed-0.1", "default", "--seeds", 1)
    assert cli("compare", *flags, "--output_dir", tmp_path) == 0
    assert "| default | 19.44 |" in (tmp_path / "comparison.md").read_text()


def test_a_saved_checkpoint_resumes(tmp_path):
    checkpoint = shutil.copytree(FIRST / "checkpoint-5", tmp_path / "checkpoint-5")
    results = train(tmp_path, "--recipe", FIRST / "recipe.yaml", "--resume_from_checkpoint", "latest")
    before = json.loads((checkpoint / "progress.json").read_text())["progress"]["losses"]
    after = json.loads((tmp_path / "history.json").read_text())["losses"]
    assert (results["run"]["steps"], after[:1]) == (10, before)
    optimizer = torch.load(tmp_path / "checkpoint-10/optimizer.bin", weights_only=True)
    assert {int(state["step"]) for state in optimizer["state"].values()} == {10}
