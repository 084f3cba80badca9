"""`predict` on whole files and folders."""

import csv
import json
import re
import shutil
import tracemalloc

import openpyxl
import pytest
from PIL import Image
from pyarrow import parquet
from transformers import pipeline

from helpers import TEXT_FLAGS, TINY_BERT, cli, error_of, review_rows, train, write_reviews


def csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_inputs_columns_are_kept_in_every_format(tmp_path, text_run, capsys):
    rows = [{"id": 7, "text": "great film", "score": "007"}, {"id": 8, "text": "dull", "extra": [1]}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for suffix in ("jsonl", "csv", "parquet"):
        assert cli("predict", text_run, tmp_path / "in.jsonl", "--output_file", tmp_path / f"out.{suffix}") == 0
    found = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert list(found[0]) == [
        "id",
        "text",
        "score",
        "extra",
        "prediction",
        "score_",
        "probability_negative",
        "probability_positive",
    ]
    assert [(row["id"], row["score"], row["prediction"]) for row in found] == [
        (7, "007", "positive"),
        (8, None, "negative"),
    ]
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist() == [found[0], found[1] | {"extra": "[1]"}]
    assert [float(row["score_"]) for row in csv_rows(tmp_path / "out.csv")] == [row["score_"] for row in found]
    capsys.readouterr()
    assert cli("predict", text_run, "great film") == 0
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(found[0]["score_"], abs=1e-6)


def test_text_stays_text_in_a_spreadsheet(tmp_path, text_run):
    texts = ["=1+1", "@cmd", "+SUM(A1)", "- a list", "-5", "fine;=2"]
    source = write_reviews(tmp_path / "in.csv", [(text, "") for text in texts], ("text", "=header"))
    assert cli("predict", text_run, source, "--output_file", tmp_path / "out.csv") == 0
    rows = csv_rows(tmp_path / "out.csv")
    assert [row["text"] for row in rows] == ["'=1+1", "'@cmd", "'+SUM(A1)", "'- a list", "-5", "fine;=2"]
    assert "'=header" in rows[0]


def test_a_folder_of_images_with_uncertainty_and_a_bad_one(tmp_path, image_run, capsys):
    (tmp_path / "photos/inner").mkdir(parents=True)
    for name in ("a.png", "inner/b.jpg"):
        Image.new("L", (9, 9), 99).save(tmp_path / "photos" / name)
    command = ("predict", image_run, tmp_path / "photos", "--output_file", tmp_path / "out.csv", "--samples", 4)
    assert cli(*command) == 0
    before = csv_rows(tmp_path / "out.csv")
    assert [(row["image"], float(row["predictive_entropy"]) > float(row["mutual_information"])) for row in before] == [
        ("a.png", True),
        ("inner/b.jpg", True),
    ]
    assert "--overwrite_output_file" in error_of(capsys, *command)
    (tmp_path / "photos/z.png").write_text("no image")
    assert "z.png is unreadable" in error_of(capsys, *command, "--overwrite_output_file", "--batch_size", 1)
    assert csv_rows(tmp_path / "out.csv") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.csv", "photos"]


@pytest.mark.parametrize("cell", ["", None, {"bytes": None, "path": None}])
def test_a_row_without_its_image_is_named(tmp_path, image_run, capsys, cell):
    Image.new("L", (9, 9), 99).save(tmp_path / "a.png")
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"image": image}) for image in ("a.png", cell)))
    command = ("predict", image_run, tmp_path / "in.jsonl", "--output_file", tmp_path / "out.csv")
    assert "row 2: the image is missing" in error_of(capsys, *command)


def test_neither_the_input_nor_a_users_file_is_replaced(tmp_path, text_run, capsys):
    source, other = write_reviews(tmp_path / "in.csv"), write_reviews(tmp_path / "other.csv")
    command = ("predict", text_run, source, "--overwrite_output_file", "--output_file")
    assert "is the input" in error_of(capsys, *command, source)
    assert "was not written by" in error_of(capsys, *command, other)
    assert "suffixes" in error_of(capsys, *command, tmp_path / "out.xlsx")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_rows_are_not_kept(tmp_path, text_run, suffix):
    def peak(count):
        source = write_reviews(tmp_path / "in.csv", [(text, label * 500) for text, label in review_rows(count)])
        tracemalloc.start()
        assert (
            cli("predict", text_run, source, "--output_file", tmp_path / f"{count}.{suffix}", "--batch_size", 256) == 0
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4200) < 1.2 * peak(2100)


def predictions(capsys, *words):
    capsys.readouterr()
    assert cli("predict", *words) == 0
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


@pytest.mark.parametrize(
    ("name", "text", "message", "flags"),
    [
        ("a.csv", "id,customer\n1,great\n2,dull\n", "trained on the column 'text'", ("--text_column", "customer")),
        ("a.csv", "great film\ndull film\n", "--header no", ("--header", "no")),
        ("a.tsv", "1\tgreat\n2\tdull\n", "no header.*1 is 'great'", ("--text_column", "1")),
    ],
)
def test_only_a_flag_chooses_another_column_than_the_models(tmp_path, text_run, capsys, name, text, message, flags):
    (tmp_path / name).write_text(text)
    assert re.search(message, error_of(capsys, "predict", text_run, tmp_path / name))
    assert [row["prediction"] for row in predictions(capsys, text_run, tmp_path / name, *flags)] == [
        "positive",
        "negative",
    ]


def test_a_model_that_names_no_column_does_not_guess_at_a_header(tmp_path, text_run, capsys):
    folder = shutil.copytree(text_run, tmp_path / "model", ignore=shutil.ignore_patterns("results.json", "check*"))
    (tmp_path / "a.csv").write_text("great film\ndull film\n")
    assert "--header yes or --header no" in error_of(capsys, "predict", folder, tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text('review\ngreat film\n""\ndull film\n')
    assert [row["review"] for row in predictions(capsys, folder, tmp_path / "a.csv")] == ["great film", "", "dull film"]


def test_the_sheet_with_the_models_column_is_read_if_there_is_just_one(tmp_path, text_run, capsys):
    book = openpyxl.Workbook()
    book.active.append(["Survey"])
    for title in ("May", "June"):
        sheet = book.create_sheet(title)
        sheet.append(["Text"])
        sheet.append([title])
        book.save(tmp_path / f"{title}.xlsx")
    assert [row["Text"] for row in predictions(capsys, text_run, tmp_path / "May.xlsx")] == ["May"]
    assert "--sheet one of 'May', 'June'" in error_of(capsys, "predict", text_run, tmp_path / "June.xlsx")
    assert predictions(capsys, text_run, tmp_path / "June.xlsx", "--sheet", "June")[0]["Text"] == "June"


def test_a_model_that_learned_to_skip_does_so_unless_it_is_told_to_read_all_tokens(tmp_path, capsys):
    path = write_reviews(tmp_path / "a.csv", [("so " * 70 + text, label) for text, label in review_rows(80)])
    sizes = json.dumps(TINY_BERT | {"num_hidden_layers": 2, "initializer_range": 0.3})
    flags = ("--train_file", path, "--max_length", 96, "--config_overrides", sizes, "--max_steps", 4, "--mc_samples", 0)
    train(folder := tmp_path / "run", *TEXT_FLAGS, *flags, "--skip_tokens", 0.25, "--no_scale_vectors")
    text = "the film was so very dull " * 14
    (skipping,), (whole,) = (predictions(capsys, folder, text, *flag) for flag in ((), ("--all_tokens",)))
    stock = pipeline("text-classification", model=str(folder))(text, truncation=True)[0]["score"]
    assert whole["score"] == pytest.approx(stock, abs=1e-6)
    assert skipping["score"] != pytest.approx(stock, abs=1e-6)
    assert "while skipping" in error_of(capsys, "predict", folder, text, "--all_tokens", "--coverage", 0.9)


@pytest.mark.parametrize(
    "flags", [("--mean", "geometric"), ("--max_new_tokens", 3), ("--text_column", "text"), ("--all_tokens",)]
)
def test_predict_refuses_a_flag_that_it_would_ignore(text_run, capsys, flags):
    assert f"{flags[0]} would have no effect" in error_of(capsys, "predict", text_run, "good", *flags)
