"""`predict --coverage`, and a regression's standard deviation."""

import json
import random
import shutil

import pandas as pd
import pytest

from helpers import TEXT_FLAGS, cli, error_of, results_of, train, write_reviews

COLOURS = ["red", "green", "blue", "pink"]
FILLER = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
TARGETS = {
    "classification": lambda rng, index: COLOURS[(index + (rng.random() < 0.3)) % 4],
    "regression": lambda rng, index: round(1000 * index + rng.gauss(0, 300), 2),
}


def rows(task, count, seed):
    rng = random.Random(seed)
    indices = [rng.randrange(4) for _ in range(count)]
    return [(" ".join([COLOURS[i], *rng.choices(FILLER, k=6)]), TARGETS[task](rng, i)) for i in indices]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coverage")
    for task in TARGETS:
        files = [
            ("--train_file", write_reviews(folder / f"{task}-train.csv", rows(task, 400, 0))),
            ("--validation_file", write_reviews(folder / f"{task}-validation.csv", rows(task, 3000, 1))),
        ]
        write_reviews(folder / f"{task}.csv", rows(task, 3000, 2))
        flags = [flag for flag in TEXT_FLAGS if flag not in ("--validation_fraction", 0.2)]
        train(folder / task, *flags, "--task", task, "--num_train_epochs", 8, *files[0], *files[1])
    return folder


def predicted(model, data, target, *flags):
    assert cli("predict", model, data, "--output_file", target, "--batch_size", 250, *flags) == 0
    return pd.read_parquet(target)


def test_a_set_of_classes_holds_the_truth_as_often_as_asked(runs, tmp_path):
    assert cli("export", runs / "classification", tmp_path / "plain") == 0
    data = runs / "classification.csv"
    found = predicted(tmp_path / "plain", data, tmp_path / "sets.parquet", "--coverage", 0.9)
    assert 0.87 < found.apply(lambda row: row.label in row.label_set, axis=1).mean() < 0.97  # ties cover more
    assert (found.label_set.str[0] == found.prediction).all()
    assert found.label_set.str.len().mean() < 2.7
    low = predicted(tmp_path / "plain", data, tmp_path / "sets.parquet", "--coverage", 0.1, "--overwrite_output_file")
    assert set(low.label_set.str.len()) == {1}


def test_an_interval_and_a_deviation_are_as_large_as_the_errors(runs, tmp_path):
    flags = ("--coverage", 0.8, "--samples", 4)
    found = predicted(runs / "regression", runs / "regression.csv", tmp_path / "values.parquet", *flags)
    truth = found.label.astype(float)
    assert 0.76 < truth.between(found.lower_bound, found.upper_bound).mean() < 0.84
    assert 0.92 < ((truth - found.prediction).abs() < 2 * found.standard_deviation).mean() < 0.98


def test_a_run_without_scores_refuses_a_coverage_and_takes_its_deviation_from_its_rmse(runs, tmp_path, capsys):
    folder = shutil.copytree(runs / "regression", tmp_path / "run")
    results = results_of(folder)
    del results["conformal"]
    (folder / "results.json").write_text(json.dumps(results))
    assert "no scores of unseen rows" in error_of(capsys, "predict", folder, "red one", "--coverage", 0.9)
    assert cli("predict", folder, "red one", "--samples", 4) == 0
    assert json.loads(capsys.readouterr().out)["standard_deviation"] >= results["validation_rmse"]


@pytest.mark.parametrize(("coverage", "message"), [(90, "between 0 and 1"), (0.9999, "Ask for 0.999 or less")])
def test_a_coverage_that_cannot_be_given_is_refused(runs, capsys, coverage, message):
    assert message in error_of(capsys, "predict", runs / "classification", "red one", "--coverage", coverage)
