import json
import re
import shutil

import numpy as np
import pytest

from helpers import ROOT, TEXT_FLAGS, cli, error_of, train
from hf_dropaut.cli.comparison import runs, scoring
from hf_dropaut.cli.comparison.methods import GRID_METHODS
from hf_dropaut.cli.comparison.summary import summarise, verdict
from hf_dropaut.cli.comparison.table import read_runs
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.data.splits import load_splits
from hf_dropaut.cli.tasks import classification
from hf_dropaut.comparison import interval
from task_data import write_task

TASK = ("--model_type", "paper_mlp", "--config_overrides", '{"image_size": 8, "hidden_size": 32}')
TASK += ("--dataset_name", "sklearn:digits", "--max_train_samples", 320, "--learning_rate", 0.01, "--mc_samples", 2)


@pytest.fixture(autouse=True)
def few_groups(monkeypatch):
    """Scoring each run without each of 32 groups would take longer than training it."""
    monkeypatch.setattr(interval, "GROUPS", 3)


def rows_of(folder):
    return {row["method"]: row for row in json.loads((folder / "comparison.json").read_text())["rows"]}


def test_the_grid_chooses_on_validation_for_each_seed_and_pays_for_every_member():
    def run(validation, test):
        metrics = {"log_loss": 1.0, "calibration_error": 0.1}
        scores = {"validation": metrics | {"accuracy": validation}, "test": metrics | {"accuracy": test}, "seconds": 2}
        return {"scores": {"": scores}, "drop_rate": 0.1}

    records = {(name, seed): run(0.5, 0.99) for name in GRID_METHODS for seed in (1, 2)}
    records |= {("fixed-0.3", 1): run(0.6, 0.7), ("fixed-0", 2): run(0.6, 0.8)}
    records |= {("level", 1): run(0.1, 0.72), ("level", 2): run(0.1, 0.82)}
    grid, level = summarise(records, ["grid", "level"], [1, 2], "grid", classification.TASK)
    assert (grid.scores, grid.seconds, level.compute) == ([0.7, 0.8], 10, 0.2)
    assert (level.difference.mean, level.difference.margin) == pytest.approx((0.02, 0), abs=1e-9)


def test_a_comparison_trains_as_train_does(tmp_path):
    methods = ["grid", "default", "default+scale", "default+mc", "units", "paper", "paper-dropaut-train", "concrete"]
    methods += ["stock", "stock+scale", "stock+mc"]
    assert cli("compare", *TASK, "--methods", *methods, "--seeds", 4, 5, "--output_dir", tmp_path) == 0
    rows = rows_of(tmp_path)
    assert list(rows) == list(dict.fromkeys([*GRID_METHODS, "stock", *methods]))
    assert (tmp_path / "comparison.png").stat().st_size
    assert (tmp_path / "comparison.md").read_text().count("\n| ") == len(rows) + 1
    assert rows["fixed-0.3"]["drop_rate"] == pytest.approx(0.3)
    assert rows["concrete"]["drop_rate"] != pytest.approx(0.1, abs=1e-3)
    single = train(tmp_path / "single", *TASK, "--seed", 5)
    assert rows["default"]["accuracies"][1] == single["test_uniform"]["accuracy"]
    assert rows["default+scale"]["accuracies"][1] == single["test_accuracy"]
    stored = read_runs(tmp_path)["default", 5]["scores"]
    assert stored[""]["test"]["log_loss"] == pytest.approx(single["test_uniform"]["log_loss"], rel=0.02)
    assert stored["scale"]["test"]["log_loss"] == pytest.approx(single["test_log_loss"], rel=1e-4)


def test_it_resumes_and_refuses_other_settings(tmp_path, monkeypatch, capsys):
    done, original = [], runs.run_one

    def run_one(accelerator, task, settings, *args, **options):
        done.append((settings.variant, settings.seed))
        if len(done) == 3:
            raise KeyboardInterrupt
        return original(accelerator, task, settings, *args, **options)

    monkeypatch.setattr(runs, "run_one", run_one)
    command = ("compare", *TASK, "--methods", "fixed-0.1,level", "--seeds", 1, 2, "--output_dir", tmp_path)
    assert (cli(*command), cli(*command), cli(*command)) == (130, 0, 0)
    assert done == [("fixed", 1), ("level", 1), ("fixed", 2), ("fixed", 2), ("level", 2)]
    assert "--learning_rate 0.01" in error_of(capsys, *command, "--learning_rate", 0.02)
    assert cli(*command, "--learning_rate", 0.02, "--overwrite_output_dir") == 0
    assert len(done) == 9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--methods", "fixed-2"), "fixed-RATE"),
        (("--methods", "level+x"), "+scale"),
        (("--seed", 1), "--seeds"),
        (("--methods", "level+mc", "--mc_samples", 0), "--mc_samples"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, capsys, flags, message):
    assert message in error_of(capsys, "compare", *TASK, *flags, "--output_dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_label_noise_spares_the_test_set():
    clean, noisy = (load_splits(DataSettings("sklearn:digits", label_noise=share), 0) for share in (0.0, 0.5))
    assert np.mean(clean.train.labels != noisy.train.labels) == pytest.approx(0.45, abs=0.04)
    assert np.mean(clean.validation.labels != noisy.validation.labels) == pytest.approx(0.45, abs=0.12)
    assert np.array_equal(clean.test.labels, noisy.test.labels)


def test_searches_over_our_own_kinds_resume_and_report_the_last_epoch(tmp_path):
    task = (*TASK, "--config_overrides", '{"image_size": 8, "hidden_size": 32, "dropout": 0.1}')
    command = ("compare", *task, "--methods", "strengths", "optuna", "--seeds", 1, "--max_train_samples", 64)
    assert cli(*command, "--output_dir", tmp_path) == 0
    rows, table = rows_of(tmp_path), (tmp_path / "runs.csv").read_text()
    assert rows["strength-0.5"]["drop_rate"] == pytest.approx(0.3)  # halfway from its own 0.1 to 0.5
    assert all(len(row["last_scores"]) == 1 for row in rows.values())
    trials = [run["kinds"] for (name, _), run in read_runs(tmp_path).items() if name.startswith("trial")]
    assert len(set(trials)) == 10
    (tmp_path / "runs.csv").write_text("".join(line for line in table.splitlines(True) if "trial-9" not in line))
    assert cli(*command, "--output_dir", tmp_path) == 0
    assert read_runs(tmp_path)["trial-9", 1]["kinds"] == trials[9]


def test_language_models_are_compared_by_perplexity(tmp_path):
    flags = ("--train_file", write_task(tmp_path, "causal-lm"), "--max_steps", 4, "--output_dir", tmp_path / "out")
    assert cli("compare", *TEXT_FLAGS, *flags, "--methods", "fixed-0.1", "default", "--seeds", 1) == 0
    row = rows_of(tmp_path / "out")["default"]
    assert row["perplexity"] == pytest.approx(np.exp(row["log_loss"]))


def test_by_default_it_judges_the_default_against_the_untouched_model(tmp_path, reviews, monkeypatch, capsys):
    calibrated = []
    original = scoring.calibrate_on_validation
    monkeypatch.setattr(scoring, "calibrate_on_validation", lambda *args: calibrated.append(args[0]) or original(*args))
    data = shutil.copy(reviews, tmp_path)
    folder = tmp_path / "out"
    command = ("compare", *TEXT_FLAGS, "--train_file", data, "--max_steps", 8, "--seeds", 1, 2, "--output_dir", folder)
    assert cli(*command) == 0
    sentence = capsys.readouterr().out.splitlines()[-1]
    shape = r"default against stock: accuracy .*; log-loss .* \(95%: .*\), at .* the time\. (Steering|No clear) .*\."
    assert re.fullmatch(shape, sentence)
    assert (folder / "comparison.md").read_text().endswith(f"{sentence}\n")
    assert list(rows_of(folder)) == ["stock", "default"]
    assert [type(model).__name__.startswith("DropAut") for model in calibrated] == [True, True]

    monkeypatch.setattr(runs, "run_one", lambda *_, **__: pytest.fail("a finished run was trained again"))
    assert cli(*command) == 0
    assert capsys.readouterr().out.splitlines()[-1] == sentence
    assert cli(*command, "--methods", "stock", "--kinds", "token") == 0
    with open(data, "a", encoding="utf-8") as file:
        file.write(reviews.read_text().splitlines(True)[-1])
    assert "--train_file has changed" in error_of(capsys, *command)


def test_only_the_default_skips_tokens_and_its_verdict_weighs_the_time(tmp_path, capsys):
    flags = ("--max_steps", 2, "--max_eval_samples", 16, "--skip_tokens", 0.25, "--output_dir", tmp_path)
    assert cli("compare", "--recipe", "digits-vit", *flags, "--methods", "fixed-0.1", "default", "--seeds", 1, 2) == 0
    assert re.search(r": training .*, and the accuracy .*\.$", capsys.readouterr().out)
    skipping = [name for (name, _), run in read_runs(tmp_path).items() if "skip_tokens" in run["settings"]]
    assert skipping == ["default", "default"]


def test_runs_without_scores_by_rows_get_an_interval_over_seeds():
    stored = read_runs(ROOT / "benchmarks/mlp-noisy")
    judged = verdict(stored, "default", range(11, 16), "fixed-0.1", classification.TASK)
    assert "95% over seeds alone" in str(judged)
    assert judged.metric.steered[0] == stored["default", 11]["scores"][""]["test"]["accuracy"]
