"""What follows the last epoch: the temperature, the scores, and what is printed."""

import json
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard

from helpers import (
    IMAGE_FLAGS,
    ROOT,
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
from hf_dropaut.cli.tasks import task_named
from hf_dropaut.cli.training import metrics, scores
from hf_dropaut.cli.training.arguments import parse_settings, public_command
from hf_dropaut.cli.training.facts import is_still_improving
from hf_dropaut.cli.training.scores import confusions, reliability
from task_data import write_task

QUICK = ("--no_scale_vectors", "--mc_samples", 0)


@pytest.mark.parametrize("task", ["classification", "token-classification"])
def test_a_run_ends_with_a_temperature_that_its_checkpoint_lacks(tmp_path, reviews, task):
    """Few steps leave a model that is right more often than it thinks."""
    data = reviews if task == "classification" else write_task(tmp_path, task)
    flags = (*TEXT_FLAGS, *QUICK, "--train_file", data, "--num_train_epochs", 3, "--label_smoothing_factor", 0.5)
    plain = train(tmp_path / "plain", *flags, "--no_calibration", "--validation_fraction", 0.3)
    tempered = train(tmp_path / "tempered", *flags, "--validation_fraction", 0.3)
    temperature, headline = tempered["calibration"]["temperature"], f"test_{task_named(task).headline}"
    assert (plain["calibration"], plain[headline]) == (None, tempered[headline])
    assert tempered["test_log_loss"] < 0.8 * plain["test_log_loss"]
    before, after = weights_of(tmp_path / "plain"), weights_of(tmp_path / "tempered")
    for name in ("classifier.weight", "classifier.bias"):
        torch.testing.assert_close(after.pop(name), before.pop(name) / temperature)
    assert_same_tensors(after, before)
    last = f"checkpoint-{plain['run']['steps']}"
    assert_same_tensors(weights_of(tmp_path / "tempered" / last), weights_of(tmp_path / "plain" / last))
    assert f"A temperature of {temperature:.3g}" in (tmp_path / "tempered/README.md").read_text()


def test_scale_reports_the_temperature_that_the_weights_hold(tmp_path, image_run):
    folder = shutil.copytree(image_run, tmp_path / "run")
    assert cli("scale", folder, "--epochs", 1) == 0
    results = json.loads((folder / "results.json").read_text())
    trained = weights_of(folder / f"checkpoint-{results['run']['steps']}")["classifier.weight"]
    temperature = results["calibration"]["temperature"]
    assert temperature != 1
    torch.testing.assert_close(patched_weights_of(folder)["classifier.weight"], trained / temperature)


def test_the_model_without_its_vector_is_scored_at_its_own_temperature(tmp_path):
    flags = ("--recipe", ROOT / "tests/fixtures/format_3/run/recipe.yaml")
    scaled, uniform = train(tmp_path / "a", *flags), train(tmp_path / "b", *flags, "--no_scale_vectors")
    assert scaled["scale_vectors"]["epoch"] > 0
    assert scaled["test_uniform"]["log_loss"] == pytest.approx(uniform["test_log_loss"], abs=2e-3)
    heads = [patched_weights_of(tmp_path / name)["classifier.weight"] for name in "ab"]
    temperatures = [results["calibration"]["temperature"] for results in (scaled, uniform)]
    torch.testing.assert_close(heads[0] * temperatures[0], heads[1] * temperatures[1])


def test_one_pass_over_the_test_set_scores_the_model_with_and_without_its_vector(tmp_path, text_run, monkeypatch):
    flags = ("scale", text_run, "--epochs", 3, "--keep_scale_vectors", "--output_dir")
    passes = []
    monkeypatch.setattr(metrics, "with_progress", lambda items, stage, *_: passes.append(stage) or items)
    assert cli(*flags, tmp_path / "one") == 0
    assert sum("test" in stage for stage in passes) == 1
    monkeypatch.setattr(scores, "Head", SimpleNamespace(after=lambda *_: None))
    assert cli(*flags, tmp_path / "two") == 0
    assert sum("test" in stage for stage in passes) == 3
    one, two = results_of(tmp_path / "one"), results_of(tmp_path / "two")
    assert one["test_log_loss"] == pytest.approx(two["test_log_loss"], rel=1e-4)
    assert one["test_uniform"] == pytest.approx(two["test_uniform"], rel=1e-4)
    assert one["test_log_loss"] != pytest.approx(one["test_uniform"]["log_loss"], rel=1e-3)


def test_test_rows_that_were_trained_on_are_also_left_out(tmp_path, capsys):
    rows = [(f"{text} {index}", label) for index, (text, label) in enumerate(review_rows(120))]
    other = {"negative": "positive", "positive": "negative"}
    unseen = [(f"so {text}", other[label]) for text, label in rows[::12]]
    files = ("--train_file", write_reviews(tmp_path / "train.csv", rows))
    files += ("--validation_file", write_reviews(tmp_path / "held.csv", [(f"a {x}", y) for x, y in rows[::2]]))
    files += ("--test_file", write_reviews(tmp_path / "final.csv", rows[::4] + unseen))
    results = train(tmp_path / "run", *TEXT_FLAGS, *QUICK, *files, "--num_train_epochs", 8, "--hub_dataset_id", "a/b")
    assert (results["test_accuracy"], results["test_unseen"]["examples"], results["test_unseen"]["accuracy"]) == (
        0.75,
        10,
        0,
    )
    assert "the 10 test rows that are not also training rows: 0.00%" in capsys.readouterr().out
    card = ModelCard.load(tmp_path / "run/README.md")
    assert "| Test, without rows that are also in training | 10 | 0.00% |" in card.text
    assert "- Test: all 40 rows of final.csv.\n" in card.text
    listed = card.data.eval_results[0]
    assert (listed.dataset_name, listed.dataset_type, listed.metric_value) == ("final.csv", "custom", 0)


def test_a_run_ends_with_its_scores_and_a_command_that_works(tmp_path, reviews, capsys):
    results = train(tmp_path / "it's here", *TEXT_FLAGS, *QUICK, "--train_file", reviews, "--max_steps", 2)
    *_, last_scores, _, predict, push = capsys.readouterr().out.splitlines()
    assert f"{results['test_accuracy']:.2%} on test" in last_scores
    assert shlex.split(push)[:3] == ["hf-dropaut", "push", str(tmp_path / "it's here")]
    assert cli(*shlex.split(predict)[1:]) == 0


def test_a_run_that_is_too_short_says_so(tmp_path, capsys):
    assert train(tmp_path, *IMAGE_FLAGS, *QUICK, "--num_train_epochs", 2)["run"]["still_improving"]
    assert "try --num_train_epochs 4." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("scores", "best", "expected"),
    [
        ([(0.5, 1.0), (0.6, 0.8)], 1, True),
        ([(0.5, 1.0)], 0, False),
        ([(0.6, 1.0), (0.5, 0.8)], 0, False),
        ([(0.5, 1.0), (0.51, 0.995)], 1, False),
        ([(1.0, 0.02), (1.0, 0.01)], 1, False),
    ],
)
def test_still_improving(scores, best, expected):
    epochs = [{"accuracy": accuracy, "log_loss": loss} for accuracy, loss in scores]
    assert is_still_improving(task_named("classification"), epochs, epochs[best]) == expected


def test_reliability_and_confusions_against_a_worked_example():
    assert reliability(np.array([0.52, 0.58, 1.0, 0.9]), np.array([True, False, True, True])) == [
        pytest.approx({"confidence": 0.55, "accuracy": 0.5, "examples": 2}),
        pytest.approx({"confidence": 0.95, "accuracy": 1, "examples": 2}),
    ]
    assert confusions(np.array([0, 0, 1, 1, 1, 1]), np.array([0, 1, 2, 2, 2, 1]), "abc") == [
        {"true": "b", "predicted": "c", "examples": 3, "share": 0.75},
        {"true": "a", "predicted": "b", "examples": 1, "share": 0.5},
    ]


@pytest.mark.parametrize(
    "flags",
    [
        ("--lora_r", 4),
        ("--hub_model_id", "a/b"),
        ("--public",),
        ("--lr_decay", 0.5),
        ("--warmup_steps", 5, "--lr_scheduler_type", "constant"),
        ("--reduction_ratio", 4),
        ("--strength", 0, "--variant", "fixed"),
        ("--scale_method", "paper", "--no_scale_vectors"),
        ("--mc_samples", 4),
        ("--label_smoothing_factor", 0.1),
    ],
)
def test_a_flag_without_effect_is_an_error(tmp_path, capsys, flags):
    words = (*TEXT_FLAGS, "--train_file", write_task(tmp_path, "regression"), *flags)
    assert f"{flags[0]} would have no effect" in error_of(capsys, "train", *words, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert flags[0] not in public_command(parse_settings([*map(str, words), "--task", "regression"]))


def test_a_metric_that_the_inferred_task_lacks_is_an_error(tmp_path, reviews, capsys):
    flags = ("--train_file", reviews, "--metric_for_best_model", "rmse", "--output_dir", tmp_path)
    assert "has no metric rmse" in error_of(capsys, "train", *TEXT_FLAGS, *flags)
