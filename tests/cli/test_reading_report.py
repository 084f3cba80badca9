"""What `train` says that it read, and what the card says of it."""

import shutil

import pytest
from huggingface_hub import ModelCard

from helpers import TEXT_FLAGS, cli, error_of, results_of, write_reviews

FLAGS = (*TEXT_FLAGS, "--max_steps", 1, "--no_scale_vectors", "--mc_samples", 0)


def rows(start, stop):
    return [(f"film {number}", ("bad", "good")[number % 2]) for number in range(start, stop)]


def printed_by(capsys, folder, *flags):
    assert cli("train", *FLAGS, *flags, "--output_dir", folder) == 0
    return capsys.readouterr()


def test_the_report(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    write_reviews(
        data / "train.csv", [(*row, "x") for row in [*rows(0, 299), ("long " * 99, "good")]], ("text", "label", "id")
    )
    for name in ("validation", "testing", "train_2"):
        write_reviews(data / f"{name}.csv", rows(1000, 1060))
    out, err = printed_by(capsys, tmp_path / "run", "--dataset_name", data)
    for fact in (
        "Task: classification (inferred",
        "train.csv: 300 rows",
        "Columns: input 'text'; label 'label'; unused 'id'",
        "test 30 set aside at random from the 300 rows of the train split",
        "Classes in train: 'bad' 135, 'good' 135",
        "Rows shared: 0 of validation also in train",
    ):
        assert fact in out
    assert sum(int(word) for word in out.split("tokens: ")[1].splitlines()[0].split() if word.isdigit()) == 1
    assert all(name in out and name in err for name in ("testing.csv", "train_2.csv"))


def test_empty_texts_and_shared_rows_warn(tmp_path, capsys):
    path = write_reviews(
        tmp_path / "a.csv", [(text * (index < 30), label) for index, (text, label) in enumerate(rows(0, 300))]
    )
    err = printed_by(capsys, tmp_path / "run", "--train_file", path, "--test_file", path).err
    assert "270 of the 300 test texts are empty" in err
    assert "test rows are also train rows" in err


@pytest.mark.parametrize("has_test", [False, True])
def test_the_card_says_which_rows_gave_its_figures(tmp_path, capsys, has_test):
    (data := tmp_path / "films").mkdir()
    for name, part in [("train", rows(0, 300)), ("test", rows(300, 400))][: 1 + has_test]:
        write_reviews(data / f"{name}.csv", part)
    printed_by(capsys, tmp_path / "run", "--dataset_name", data, "--max_test_samples", 20, "--license", "mit")
    card = ModelCard.load(tmp_path / "run/README.md")
    source = (
        "20 of the 100 rows of the test split"
        if has_test
        else "20 set aside at random from the 300 rows of the train split"
    )
    assert f"- Test: {source} of films, with seed 42." in card.text
    assert (card.data.eval_results[0].dataset_split, card.data.license) == ("test" if has_test else "train", "mit")
    assert cli("export", tmp_path / "run", tmp_path / "plain", "--license", "apache-2.0") == 0
    assert ModelCard.load(tmp_path / "plain/README.md").data.license == "apache-2.0"
    assert "lower-case ids" in error_of(capsys, "export", tmp_path / "run", tmp_path / "other", "--license", "My Own")


def test_scale_on_other_data_leaves_the_account_of_training(tmp_path, text_run):
    folder, other = shutil.copytree(text_run, tmp_path / "run"), tmp_path / "other.csv"
    write_reviews(other, [(text, {"bad": "negative", "good": "positive"}[label]) for text, label in rows(0, 400)])
    assert cli("scale", folder, "--epochs", 1, "--train_file", other, "--seed", 7) == 0
    assert results_of(folder)["run"] == results_of(text_run)["run"]
    card = (folder / "README.md").read_text()
    for fact in ("from scratch on reviews.csv", "400 rows of other.csv, with seed 7", "may have been trained on"):
        assert fact in card
