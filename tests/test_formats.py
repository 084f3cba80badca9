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
    assert json.loads((tmp_path / "config.json").read_text())["dropaut"]["format_version"] == 2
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


@pytest.mark.parametrize("recipe", ["recipe.yaml", "saved-recipe.yaml"])
def test_a_half_finished_run_ends_as_it_would_have(tmp_path, recipe):
    shutil.copytree(FIRST / "half-run/checkpoint-13", tmp_path / "checkpoint-13")
    results = train(tmp_path, "--recipe", FIRST / "half-run" / recipe, "--resume_from_checkpoint", "latest")
    expected = json.loads((FIRST / "half-run/expected.json").read_text())
    losses = json.loads((tmp_path / "history.json").read_text())["losses"]
    assert losses == [pytest.approx(entry, abs=1e-3) for entry in expected["losses"]]
    assert results["test_log_loss"] == pytest.approx(expected["test_log_loss"], abs=1e-3)


def resumed_trainer(folder, settings, gain):
    rows = [{"input_ids": torch.tensor([1, 3 + i % 9, 3 + i % 7, 2]), "labels": i % 2} for i in range(48)]
    model = hd.patch_model(AutoModelForSequenceClassification.from_pretrained(FIRST / "adapter/base"), **settings)
    arguments = TrainingArguments(folder, max_steps=20, save_steps=8, learning_rate=0.01, use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=rows[:32], callbacks=[hd.DropAutCallback(rows[32:], gain=gain)])
    trainer.train(resume_from_checkpoint=str(FIRST / "trainer/checkpoint-8"))
    return trainer


def test_a_trainers_checkpoint_ends_as_it_would_have(tmp_path):
    assert_as_expected(resumed_trainer(tmp_path, {"kinds": "element"}, 1.6).model, FIRST / "trainer", tolerance=1e-3)


def test_a_trainers_checkpoint_resumes_under_todays_defaults(tmp_path):
    trainer = resumed_trainer(tmp_path, {}, None)
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {20}
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "checkpoint-20")
    assert_same_tensors(loaded.state_dict(), trainer.model.state_dict())
    assert loaded.state_dict().keys() > weights_of(FIRST / "trainer/checkpoint-8").keys()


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
