"""Imports point one way, and each usual extension is one change."""

import ast
import json
from importlib.util import resolve_name

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import hf_dropaut as hd
from helpers import ROOT, TEXT_FLAGS, python, train
from hf_dropaut.cli import tasks
from hf_dropaut.layers import all_layers, kinds
from hf_dropaut.sites import table
from zoo import batch_of, build, logits

DOWNWARDS = "cli comparison trainers methods onnx inference heads saved patching sites skipping layers".split()  # noqa: SIM905
TOP_OF_SKIPPING = ("method.py", "calls.py", "fit.py")  # these count as methods


def imports_of(part):
    for path in (ROOT / "hf_dropaut" / part).rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path.name, f"{module}.{name.name}") for name in node.names)


@pytest.mark.parametrize("part", DOWNWARDS[1:])
def test_imports_point_down(part):
    above = tuple(f"hf_dropaut.{name}." for name in DOWNWARDS[: DOWNWARDS.index(part)])
    upward = [(name, target) for name, target in imports_of(part) if target.startswith(above)]
    assert [pair for pair in upward if part != "skipping" or pair[0] not in TOP_OF_SKIPPING] == []


def test_importing_the_package_loads_no_optional_library():
    names = "{'datasets', 'timm', 'matplotlib', 'sklearn', 'evaluate', 'peft', 'trl', 'lightning', "
    names += "'sentence_transformers', 'onnxruntime'}"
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
