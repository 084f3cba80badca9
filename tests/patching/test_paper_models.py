"""The papers' networks and recipes."""

import json
import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModel, pipeline

import hf_dropaut as hd
from helpers import assert_same_tensors, cli, error_of, python, train, weights_of
from hf_dropaut.cli.training import loop
from hf_dropaut.cli.training.arguments import read_recipe, recipe_names
from zoo import as_if_trained, batch_of, build, logits, parameter_count

COUNTS = [
    ("paper_mlp", 10, 2, (1_276_810, 1_278_412, 2_558_410, 1_438_510)),
    ("paper_simplenet", 10, 5, (5_492_682, 5_493_839, 5_772_362, 5_528_722)),
    ("paper_sl_vit", 10, 28, (17_532_691, 17_538_824, 19_293_589, 17_758_435)),
    ("paper_sl_vit", 100, 28, (17_550_061, 17_556_194, 19_310_959, 17_775_805)),
    ("paper_encoder", 2, 13, (22_016_257, 22_019_598, 22_871_553, 22_126_289)),
]
FEW = ("--max_train_samples", 20, "--max_eval_samples", 4, "--per_device_train_batch_size", 2, "--max_steps", 2)
RETRAIN = ("--recipe", "paper-mnist-mlp", "--dataset_name", "sklearn:digits", "--dropaut_mode", "steered")
RETRAIN += ("--config_overrides", json.dumps({"image_size": 8, "hidden_size": 32}), "--mc_samples", 0)


@pytest.mark.parametrize(("model_type", "classes", "sites", "counts"), COUNTS)
def test_parameter_counts_are_the_papers(model_type, classes, sites, counts):
    config = AutoConfig.for_model(model_type, num_labels=classes)
    configs = [hd.patch_config(config, hd.DropAutConfig.paper(name)) for name in ("dropaut", "units", "bottleneck")]
    with torch.device("meta"):
        models = [AutoModel.from_config(each) for each in (config, *configs)]
    assert tuple(map(parameter_count, models)) == counts
    assert len(hd.layers.named_layers(models[1])) == sites


@pytest.mark.filterwarnings("ignore:The validation set has only")
@pytest.mark.parametrize("name", [name for name in recipe_names() if name.startswith(("paper-", "bench-"))])
def test_every_recipe_runs_a_few_steps(tmp_path, reviews, text_run, name):
    recipe = read_recipe(name)
    data = ["--dataset_name", reviews if "imdb" in recipe["dataset_name"] else "sklearn:digits"]
    if "model_name_or_path" in recipe:
        data += ["--model_name_or_path", text_run]
    samples = int(recipe.get("task") != "causal-lm")
    results = train(tmp_path, "--recipe", name, *data, *FEW, "--mc_samples", samples, "--save_total_limit", 1)
    assert results["run"]["steps"] == 2
    assert 0 < results["test_log_loss"] < 100


def test_the_one_unit_head_gives_two_classes_and_ignores_padding(tmp_path):
    model = build("paper_encoder", num_labels=2)
    batch = batch_of("paper_encoder")
    scores = logits(model, batch)
    assert (model.classifier.out_features, scores.shape) == (1, (4, 2))
    torch.testing.assert_close(logits(model, {"input_ids": batch["input_ids"][:1, :5]}), scores[:1])


def test_no_token_of_sl_vit_attends_to_itself():
    model, seen = build("paper_sl_vit"), []
    model.blocks[0].attention.dropout.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    logits(model, batch_of("paper_sl_vit"))
    assert not seen[0].diagonal(dim1=-2, dim2=-1).any()


def test_a_patched_paper_model_unpickles_in_a_fresh_process(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(as_if_trained(hd.patch_model(build("paper_mlp")))))
    script = "import pickle; print(type(pickle.load(open('model', 'rb'))).__name__)"
    assert python("-c", script, cwd=tmp_path).stdout.strip() == "DropAutPaperMLP"


@pytest.fixture
def scripted_validation(monkeypatch):
    """The loss is lowest after epoch 2."""

    def score(*_, **__):
        return {"accuracy": 0.5, "log_loss": next(losses)}

    losses = iter([0.9, 0.5, 0.6, 0.7] * 3)
    monkeypatch.setattr(loop, "score", score)


def test_choose_then_retrain(tmp_path, monkeypatch, scripted_validation, capsys):
    flags, steps, original = (*RETRAIN, "--early_stopping_patience", 2, "--patched"), [], loop.TrainingLoop._step

    def step(self, batches):
        if self.validates:
            return original(self, batches)
        if self.progress.step == 20 and len(steps) > 24:  # in the second run only, and only once
            steps.clear()
            raise KeyboardInterrupt
        steps.append(len(batches[0]["labels"]))
        original(self, batches)

    monkeypatch.setattr(loop.TrainingLoop, "_step", step)
    results = train(tmp_path / "a", *flags)
    examples = results["run"]["examples"]
    assert (results["run"]["best_epoch"], results["run"]["epochs"], results["validation_log_loss"]) == (2, 4, 0.5)
    assert sum(steps) == 2 * (examples["train"] + examples["validation"])
    first = json.loads((tmp_path / "a/history.json").read_text())["losses"]
    reloaded = pipeline("image-classification", model=str(tmp_path / "a")).model
    assert hd.drop_rates(reloaded)["head"] == pytest.approx(first[3]["drop_rate"], abs=1e-6)
    assert "import hf_dropaut" in (tmp_path / "a/README.md").read_text()
    assert "retrained" in error_of(capsys, "scale", tmp_path / "a")

    assert cli("train", *flags, "--output_dir", tmp_path / "b") == 130
    train(tmp_path / "b", *flags, "--resume_from_checkpoint", "latest")
    assert_same_tensors(weights_of(tmp_path / "a"), weights_of(tmp_path / "b"))
