"""Imports point one way, old import paths work, and each usual extension is one change."""

import ast
import importlib
import json
from importlib.util import resolve_name

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import hf_dropaut as hd
from helpers import ROOT, TEXT_FLAGS, python, train
from hf_dropaut import tasks
from hf_dropaut.layers import all_layers, kinds
from hf_dropaut.sites import table
from zoo import batch_of, build, logits

DOWNWARDS = ["commands", "training", "tasks", "integrations", "steering", "sites", "layers"]
OLD_NAMES = {
    "callback": "DropAutCallback",
    "cli": "main",
    "comparison.command": "compare CompareSettings",
    "config": "DropAutConfig VARIANTS",
    "errors": "DropAutError TrainingStoppedError",
    "inference": "MCPrediction ScaleReport export_plain fit_scale_vectors mc_predict",
    "layers": "AutoDropout BottleneckDropAut DropAut UnitsDropAut build_layer named_layers",
    "layers.base": "AutoDropout",
    "patching": "patch_config patch_model",
    "patching.api": "patch_config patch_model",
    "patching.classes": "DropAutBertModel",
    "steering": "RateSteering drop_rates unit_statistics STEERING_INTERVAL",
    "training.build": "load_classifier prepare_data",
    "training.predict": "predict",
    "training.rescale": "rescale ScaleSettings",
    "training.run": "train",
    "training.sharing": "export push",
}


@pytest.mark.parametrize("part", DOWNWARDS)
def test_imports_point_down(part):
    upwards = []
    for path in (ROOT / "hf_dropaut" / part).rglob("*.py"):
        tree, package = ast.parse(path.read_text(encoding="utf-8")), ".".join(path.parent.relative_to(ROOT).parts)
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level)
        targets = {resolve_name("." * node.level + (node.module or ""), package) for node in imports}
        if not ast.get_docstring(tree).startswith("An import path of version"):
            above = tuple(f"hf_dropaut.{name}" for name in DOWNWARDS[: DOWNWARDS.index(part)])
            upwards += [(path.name, target) for target in targets if target.startswith(above)]
    assert upwards == []


@pytest.mark.parametrize(("module", "names"), OLD_NAMES.items())
def test_released_import_paths_work(module, names):
    imported = importlib.import_module(f"hf_dropaut.{module}")
    assert [name for name in names.split() if not hasattr(imported, name)] == []


def test_importing_the_package_loads_no_optional_library():
    names = (
        "{'datasets', 'timm', 'matplotlib', 'sklearn', 'evaluate', 'peft', 'trl', 'lightning', 'sentence_transformers'}"
    )
    assert python("-c", f"import sys, hf_dropaut; print(sorted({names} & sys.modules.keys()))").stdout.strip() == "[]"


def test_a_new_kind_is_one_entry(monkeypatch, tmp_path):
    monkeypatch.setitem(kinds.KINDS, "column", kinds.Kind("branch", lambda shape: shape[-1:]))
    model, batch = hd.patch_model(build("bert"), kinds="column"), batch_of("bert")
    layer = all_layers(model)["blocks.1.mlp.column"].train()
    layer.set_rate(0.5)
    assert set(layer(torch.ones(2, 7, 32)).mean((0, 1)).tolist()) == {0, 2}
    model.eval().save_pretrained(tmp_path)
    assert hd.drop_rates(AutoModelForSequenceClassification.from_pretrained(tmp_path)) == hd.drop_rates(model)
    assert torch.equal(logits(hd.export_plain(model), batch), logits(model, batch))


def test_a_new_architecture_is_one_row(monkeypatch):
    monkeypatch.setitem(table.ROWS, "electra", table.ROWS["roberta"])
    assert list(hd.drop_rates(hd.patch_model(build("electra")))) == list(
        hd.drop_rates(hd.patch_model(build("roberta")))
    )


def test_a_new_task_is_one_file(monkeypatch, request, tmp_path, reviews):
    (tmp_path / "doubled.py").write_text(
        "from .classification import Classification\n"
        "class Doubled(Classification):\n"
        "    name = 'doubled'\n"
        "    def loss(self, *args): return 2 * super().loss(*args)\n"
        "TASK = Doubled()\n"
    )
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    tasks.all_tasks.cache_clear()
    request.addfinalizer(tasks.all_tasks.cache_clear)
    flags = ("--task", "doubled", "--max_steps", 5, "--learning_rate", 1e-9)
    train(tmp_path / "run", *TEXT_FLAGS, "--train_file", reviews, *flags)
    assert json.loads((tmp_path / "run/history.json").read_text())["losses"][0]["loss"] == pytest.approx(
        1.386, abs=0.05
    )
