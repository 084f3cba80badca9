import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import hf_dropaut as hd
from helpers import (
    IMAGE_FLAGS,
    TEXT_FLAGS,
    assert_same_tensors,
    cli,
    error_of,
    patched_weights_of,
    results_of,
    review_rows,
    train,
    weights_of,
    write_reviews,
)
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.data.splits import load_splits
from hf_dropaut.cli.storage.folders import load_with_sites
from hf_dropaut.cli.tasks.classification import ClassificationMetrics
from hf_dropaut.cli.training import fit, loop
from hf_dropaut.cli.training.arguments import parse_settings, recipe_names
from hf_dropaut.cli.training.loop import build_optimizer
from hf_dropaut.cli.training.settings import TrainSettings
from hf_dropaut.patching.configs import read_record
from zoo import build


def test_the_results_are_those_of_the_saved_model(image_run):
    results = results_of(image_run)
    splits = load_splits(DataSettings("sklearn:digits", test_fraction=0.2, max_eval_samples=101), 42)
    classify = pipeline("image-classification", model=str(image_run))
    for name, part in (("validation", splits.validation), ("test", splits.test)):
        images = [row["image"] for row in part.table.rows.select(part.indices)]
        predicted = [int(top["label"]) for (top,) in classify(images, top_k=1)]
        assert results[f"{name}_accuracy"] == pytest.approx(np.mean(predicted == part.labels))
    assert results["test_accuracy"] > 0.5
    for method in ("uniform", "monte_carlo", "non_uniform"):
        assert {"accuracy", "log_loss", "calibration_error"} <= results["inference"][method].keys()


@pytest.mark.parametrize(("metric", "epoch"), [("eval_loss", 2), ("accuracy", 3)])
def test_the_best_epoch_is_kept(tmp_path, reviews, monkeypatch, metric, epoch):
    scores = iter([(0.5, 0.7), (0.6, 0.3), (0.9, 0.4), (0.8, 0.5)])
    monkeypatch.setattr(loop, "score", lambda *_, **__: dict(zip(("accuracy", "log_loss"), next(scores), strict=True)))
    flags = ("--num_train_epochs", 4, "--metric_for_best_model", metric, "--no_scale_vectors", "--save_total_limit", 4)
    results = train(tmp_path, *TEXT_FLAGS, "--train_file", reviews, *flags, "--no_calibration")
    assert (results["run"]["best_epoch"], results["scale_vectors"]) == (epoch, None)
    assert_same_tensors(patched_weights_of(tmp_path), weights_of(tmp_path / f"checkpoint-{14 * epoch}"))


def test_test_labels_have_no_effect_on_the_model(tmp_path, reviews):
    flipped = [(text, {"negative": "positive", "positive": "negative"}[label]) for text, label in review_rows(20)]
    for name, rows in (("true", review_rows(20)), ("flipped", flipped)):
        test = write_reviews(tmp_path / f"{name}.csv", rows)
        train(tmp_path / name, *TEXT_FLAGS, "--train_file", reviews, "--test_file", test)
    assert_same_tensors(weights_of(tmp_path / "true"), weights_of(tmp_path / "flipped"))
    assert results_of(tmp_path / "true")["test_accuracy"] == 1 - results_of(tmp_path / "flipped")["test_accuracy"] > 0.9


def test_the_saved_recipe_repeats_the_run(tmp_path, text_run):
    train(tmp_path, "--recipe", text_run / "recipe.yaml")
    assert_same_tensors(weights_of(tmp_path), weights_of(text_run))


def test_accumulation_equals_a_larger_batch(tmp_path):
    flags = (*IMAGE_FLAGS, "--variant", "fixed", "--drop_rate", 0, "--max_steps", 5, "--no_scale_vectors")
    whole = train(tmp_path / "a", *flags)
    parts = train(tmp_path / "b", *flags, "--per_device_train_batch_size", 16, "--gradient_accumulation_steps", 4)
    assert parts["test_log_loss"] == pytest.approx(whole["test_log_loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            ("--dropaut_mode", "paper", "--variant", "units", "--constraint", "0,0.1"),
            hd.DropAutConfig.paper("units", constraint=(0, 0.1)),
        ),
        (
            ("--mixed_precision", "bf16", "--gradient_checkpointing", "--sites", "head", "*.mlp"),
            hd.DropAutConfig(sites=["head", "*.mlp"]),
        ),
        (
            ("--variant", "level", "--constraint", 0.1, 0.3, "--report_to", "tensorboard"),
            hd.DropAutConfig("level", constraint=(0.1, 0.3)),
        ),
    ],
)
def test_flags_reach_the_model(tmp_path, reviews, flags, expected):
    results = train(tmp_path, *TEXT_FLAGS, "--train_file", reviews, "--num_train_epochs", 6, *flags)
    assert read_record(load_with_sites(str(tmp_path))[1].config).settings == expected
    assert results["test_accuracy"] > 0.8
    assert any(tmp_path.rglob("events.out.*")) == ("tensorboard" in flags)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2}),
        ("t5", {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}),
        ("electra", {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}),
    ],
)
def test_other_text_architectures(tmp_path, reviews, model_type, overrides):
    flags = ("--model_type", model_type, "--config_overrides", json.dumps(overrides), "--max_steps", 2)
    results = train(tmp_path, *TEXT_FLAGS, "--train_file", reviews, *flags)
    assert results["drop_rates"].keys() == hd.drop_rates(load_with_sites(str(tmp_path))[1]).keys()


@pytest.mark.parametrize("variant", ["bottleneck", "dropaut"])
def test_fine_tuning_a_finished_run_on_pairs_with_new_classes(tmp_path, text_run, variant, capsys):
    rows = [("the film", text, "abc"[index % 3]) for index, (text, _) in enumerate(review_rows())]
    path = write_reviews(tmp_path / "a.csv", rows, ("sentence1", "sentence2", "label"))
    train(
        tmp_path / "run", "--model_name_or_path", text_run, "--train_file", path, "--max_steps", 2, "--variant", variant
    )
    capsys.readouterr()
    assert cli("predict", tmp_path / "run", "the film", "--text_pair", "was good") == 0
    assert list(json.loads(capsys.readouterr().out)["probabilities"]) == ["a", "b", "c"]


def test_biases_and_norms_are_not_decayed():
    model = hd.patch_model(build("swin"))
    decayed, exempt = build_optimizer(model, TrainSettings(weight_decay=0.1, learning_rate=1e-3)).param_groups
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert (decayed["weight_decay"], exempt["weight_decay"]) == (0.1, 0)
    assert {names[p] for p in exempt["params"]} == {name for name in names.values() if "bias" in name or "norm" in name}


def test_metrics_against_a_worked_example():
    scores = ClassificationMetrics(keep_in_memory=True).compute(
        predictions=[0, 0, 0, 1], references=[0, 0, 1, 1], confidences=[0.9, 0.9, 0.9, 0.5], losses=[1.0, 2.0, 3.0, 2.0]
    )
    calibration = 0.75 * (0.9 - 2 / 3) + 0.25 * 0.5
    assert scores == pytest.approx(
        {"accuracy": 0.75, "f1": (4 / 5 + 2 / 3) / 2, "log_loss": 2, "calibration_error": calibration}
    )


@pytest.mark.parametrize("name", recipe_names())
def test_flags_override_a_shipped_recipe(name):
    shipped = parse_settings(["--recipe", name])
    assert shipped.clean_text == ("imdb" in shipped.dataset_name and "gpt2" not in name)
    settings = parse_settings(
        ["--recipe", name, "--train_file", "a.csv", "--model_name_or_path", "m", "--learning_rate", "5e-5"]
    )
    assert (settings.dataset_name, settings.model_type, settings.config_overrides, settings.learning_rate) == (
        None,
        None,
        None,
        5e-5,
    )


def test_yaml_traps_in_a_recipe(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "model_type: vit\ndataset_name: x\nlearning_rate: 1e-3\nmixed_precision: no\n", "utf-8-sig"
    )
    settings = parse_settings(["--recipe", str(tmp_path / "r.yaml")])
    assert (settings.learning_rate, settings.mixed_precision) == (1e-3, "no")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--learning_rat", 1), "did you mean --learning_rate?"),
        (("--learning_rate", "fast"), "invalid float"),
        (("--learning_rate", -1), "--learning_rate -1.0: use a number"),
        (("--variant", "unit"), "Choose from dropaut"),
        (("--constraint", 0.3, 0.1), "Did you mean (0.1, 0.3)?"),
        (("--recipe", "imdb"), "neither a file nor one of"),
        (("--recipe", "typo.yaml"), "Recipe typo.yaml: --epochs is unknown"),
        (("--recipe", "broken.yaml"), "Recipe broken.yaml"),
        (("--lr_scheduler_type", "step"), "linear, cosine"),
        (("--mixed_precision", "fp8"), "no, bf16, fp16"),
        (("--report_to", "paper"), "unknown or not installed"),
        (("--config_overrides", '{"depth": 1}'), "no setting 'depth'"),
        (("--train_file", "nowhere.csv"), "does not exist"),
        (("--label_column", "y"), "no column 'y'"),
        (("--model_type", "", "--model_name_or_path", "./nowhere"), "no such folder"),
        (("--model_type", "vit", "--config_overrides", "{}"), "cannot classify"),
        (("--max_length", 600), "limit of 512 tokens"),
        (("--resume_from_checkpoint", "nowhere"), "holds no checkpoint"),
        (("--output_dir", "typo.yaml/run"), "is a file"),
    ],
)
def test_mistakes_fail_in_one_line_before_a_model_loads(tmp_path, monkeypatch, capsys, reviews, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fit, "build_model", lambda *_: pytest.fail("a model was loaded"))
    (tmp_path / "typo.yaml").write_text("epochs: 3")
    (tmp_path / "broken.yaml").write_text("a: [")
    assert message in error_of(capsys, "train", *TEXT_FLAGS, "--train_file", reviews, "--output_dir", "run", *flags)
    assert not (tmp_path / "run").exists()


def test_predict_on_image_files_by_monte_carlo(tmp_path, image_run, capsys):
    Image.new("L", (20, 30), 200).save(tmp_path / "a.png")
    assert cli("predict", image_run, "--samples", 8, tmp_path / "a.png") == 0
    row = json.loads(capsys.readouterr().out)
    assert sum(row["probabilities"].values()) == pytest.approx(1)
    assert 0 < row["mutual_information"] < row["predictive_entropy"]
    assert "b.png is unreadable" in error_of(capsys, "predict", image_run, tmp_path / "b.png")


@pytest.mark.usefixtures("any_gain_is_kept")
def test_scale_refits_a_run_in_place(tmp_path, image_run):
    folder = shutil.copytree(image_run, tmp_path / "run")
    assert (
        cli("scale", folder, "--sites", "head,embeddings", "--epochs", 1, "--method", "paper", "--no_calibration") == 0
    )
    before, after = patched_weights_of(image_run), patched_weights_of(folder)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"classifier.dropaut.scale", "vit.embeddings.dropout.dropaut.scale"}
    assert results_of(folder)["test_uniform"] == pytest.approx(results_of(image_run)["test_uniform"])


def test_scale_on_a_model_that_was_trained_elsewhere(tmp_path, text_run, reviews, capsys):
    stock = hd.export_plain(AutoModelForSequenceClassification.from_pretrained(text_run))
    stock.classifier.load_state_dict({name: value.flip(0) for name, value in stock.classifier.state_dict().items()})
    stock.config.id2label = {0: "POSITIVE", 1: "NEGATIVE"}
    for part in (stock, AutoTokenizer.from_pretrained(text_run)):
        part.save_pretrained(tmp_path / "stock")
    assert "--output_dir" in error_of(capsys, "scale", tmp_path / "stock", "--train_file", reviews)
    assert cli("scale", tmp_path / "stock", "--train_file", reviews, "--output_dir", tmp_path / "scaled") == 0
    assert results_of(tmp_path / "scaled")["test_accuracy"] > 0.9
