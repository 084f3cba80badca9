"""Users' files, as they really save them."""

import csv
import gzip
import json

import numpy as np
import openpyxl
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from helpers import review_rows, write_reviews
from hf_dropaut import DropAutError
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.data.splits import load_splits, stratified_order

pytestmark = pytest.mark.filterwarnings("ignore:The validation set has only")

AWKWARD = ["NA", "None", "null", 'He said "no"; twice, loudly', "two\nlines", "007", "=1+1", "a\ttab"]
ROWS = [*review_rows(30), *((text, "negative") for text in AWKWARD)]


def splits_of(path, **options):
    return load_splits(DataSettings(train_file=str(path), **options), seed=0)


def contents(splits):
    """Each split's inputs and class names."""
    return [
        [(*row.values(), splits.classes[label]) for row, label in zip(part.inputs(), part.labels, strict=True)]
        for part in (splits.train, splits.validation, splits.test)
    ]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    found = contents(splits_of(write_reviews(tmp_path_factory.mktemp("clean") / "a.csv", ROWS)))
    assert sorted(row for part in found for row in part) == sorted(ROWS)
    return found


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("semicolons.csv", {"delimiter": ";"}),
        ("tabs.tsv", {"delimiter": "\t"}),
        ("bom [1].CSV", {"encoding": "utf-8-sig"}),
        ("quoted.csv", {"quoting": csv.QUOTE_ALL, "delimiter": ";", "encoding": "utf-8-sig"}),
        ("crlf.csv", {"lineterminator": "\r\n", "rows": [(t.replace("\n", "\r\n"), label) for t, label in ROWS]}),
        ("case.csv", {"header": (" Text", "LABEL ")}),
        ("german.csv", {"header": ("Kommentar", "Bewertung")}),
        ("blank.csv", {"rows": [(), *ROWS[:5], ("", ""), (" ",), *ROWS[5:], ()]}),
        ("padded.csv", {"header": ("text", "label", "", ""), "rows": [(t, f" {label} ", "", "") for t, label in ROWS]}),
        ("index.csv", {"header": ("", "label", "id", "body"), "rows": [(i, y, i, t) for i, (t, y) in enumerate(ROWS)]}),
    ],
)
def test_spreadsheet_forms_give_the_clean_result(tmp_path, clean, name, options):
    assert contents(splits_of(write_reviews(tmp_path / name, **{"rows": ROWS} | options))) == clean


def test_other_formats_give_the_clean_result(tmp_path, clean):
    records = [{"text": text, "label": label} for text, label in ROWS]
    (tmp_path / "a.jsonl").write_text("\r\n\r\n".join(map(json.dumps, records)), encoding="utf-8-sig", newline="")
    Dataset.from_list(records).to_parquet(tmp_path / "a [1].parquet")
    hinted = write_reviews(tmp_path / "sep.csv", ROWS, delimiter=";")
    hinted.write_bytes(b"sep=;\n" + hinted.read_bytes())
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(hinted.read_bytes()))
    write_reviews(tmp_path / "tabs.txt", ROWS, delimiter="\t")
    book = openpyxl.Workbook()
    for row in [(), ("text", "label"), *ROWS]:
        book.active.append(row)
    for (cell,) in book.active.iter_rows(max_col=1):
        cell.data_type = "s" if cell.value else "n"
    book.save(tmp_path / "a.xlsx")
    for name in ("a.jsonl", "a [1].parquet", "sep.csv", "a.json", "a.csv.gz", "tabs.txt", "a.xlsx"):
        assert contents(splits_of(tmp_path / name)) == clean


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_another_encoding_must_be_named(tmp_path, clean, encoding):
    path = write_reviews(tmp_path / "a.csv", ROWS, encoding=encoding)
    with pytest.raises(DropAutError, match="a.csv is not in the encoding utf-8.*--file_encoding"):
        splits_of(path)
    assert contents(splits_of(path, file_encoding=encoding)) == clean


def test_an_edited_file_is_read_again(tmp_path):
    splits_of(write_reviews(tmp_path / "a.csv", ROWS))
    edited = write_reviews(tmp_path / "a.csv", [(text, label.upper()) for text, label in ROWS])
    assert splits_of(edited).classes == ["NEGATIVE", "POSITIVE"]


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["2", "1"], ["1", "2"]),
        (["1", "-1", "0"], ["-1", "0", "1"]),
        (["10", "9.0", "+9", "9,00"], ["9", "10"]),
        (["042", "007"], ["007", "042"]),
        (["#sport", "#news"], ["#news", "#sport"]),
        (["None", "NA"], ["NA", "None"]),
        (["TRUE", "False"], ["false", "true"]),
        (["caf\u00e9", "cafe\u0301", "C", "C++"], ["C", "C++", "caf\u00e9"]),
    ],
)
def test_labels_keep_their_names(tmp_path, values, classes):
    rows = [(f"text {number}", value) for number, value in enumerate(10 * values)]
    assert splits_of(write_reviews(tmp_path / "a.csv", rows)).classes == classes


def test_sentence_pairs(tmp_path):
    rows = [(f"a{i}", f"b{i}", i % 2) for i in range(20)]
    named = splits_of(write_reviews(tmp_path / "a.csv", rows, ("Premise", "Hypothesis", "label")))
    path = write_reviews(tmp_path / "b.csv", rows, ("left", "right", "label"))
    with pytest.raises(DropAutError, match="cannot tell which of 'left', 'right' is the text column.*--text_column"):
        splits_of(path)
    assert contents(splits_of(path, text_column="LEFT", text_pair_column="right")) == contents(named)
    assert named.train.columns.inputs == ("Premise", "Hypothesis")


GOOD = "good,a\nbad,b\n" * 12


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", f"Reviews 2026\ntext,label\n{GOOD}", "a.csv, row 1: 'Reviews 2026' looks like a title"),
        ("a.csv", f"Reviews;\n\ntext;label\n{GOOD.replace(',', ';')}", "a.csv, row 1: 'Reviews' looks like a title"),
        ("a.csv", f"Reviews, March\ntext,label\n{GOOD}", "a.csv, row 1: .* looks like a title"),
        ("a.csv", f'text,label\n"two\nlines",a\n\nfine,\n{GOOD}', "a.csv, row 4: the label is empty"),
        ("a.csv", f"text,label\nno label\n{GOOD}", "a.csv, row 2: the label is empty"),
        ("a.csv", f"text,label\nwell, well,a\n{GOOD}", "a.csv, row 2: it has more cells"),
        ("a.csv", f'text,label\n"open,a\n{GOOD}', "a.csv, row 2: bad quoting"),
        ("a.csv", f"text,label\n{GOOD}text,label\n", "a.csv, row 26: .*repeated header row"),
        ("a.csv", f"text,Text\n{GOOD}", "a.csv, row 1: two columns"),
        ("a.csv", f"text,label\n{GOOD}x,A\n", "row 26: .* differ only in case"),
        ("a.csv", f"text,label\n{GOOD}x,a.\n", "row 26: .*a full stop"),
        ("a.csv", "text,label\nx,1\ny,0\nz,#N/A\n", "row 4: .*looks like a missing value"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": "y", "label": NaN}', "row 2: .*looks like a missing value"),
        ("a.csv", "text,label,body\n,a,x\n ,b,y\n", "column 'text' is empty in every row"),
        ("a.csv", f"text,label\n{GOOD}x,a|b\n", "row 26: .*--task multi-label"),
        ("a.csv", "text,label\n" + "".join(f"x,{i}\n" for i in range(50)), "--task regression"),
        ("a.csv", "text,label\nx,a\ny,a\n", "two classes or more"),
        ("a.csv", "text,label\nx,a\ny,b\n", "too few rows"),
        ("a.csv", "text,label\n", "no data rows"),
        ("a.csv", "", "is empty"),
        pytest.param("a.csv", f"text,label\n{'x' * 1_000_001},a\n", "row 2: .*limit of 1,000,000", id="long"),
        ("a.jsonl", '{"text": "x", "label": [0, 1]}', "a.jsonl, row 1: .*--task multi-label"),
        ("a.jsonl", '{"text": "x", "label": 1}\n\n{"text": "y", "label": null}', "a.jsonl, row 3: the label is empty"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": ', "a.jsonl, row 2: this is not a JSON object"),
        ("a.parquet", "not parquet", "a.parquet cannot be read"),
        ("a.xls", "", "Save it as CSV"),
        ("a.xlsx", "not a workbook", "a.xlsx cannot be read"),
        ("a.csv.gz", "not gzip", "a.csv.gz cannot be read"),
        ("a.json", '[{"text": "x", "label": 1}, 3]', "row 2: this is not a JSON object"),
        ("a.csv", f"text,label\n{GOOD}x,#REF!\n", "row 26: .*from a spreadsheet"),
        ("a.csv", "text,label\nx,07\ny,7\n", "row 3: .*leading zeros"),
    ],
)
def test_errors_name_the_file_the_row_and_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(DropAutError, match=message):
        splits_of(tmp_path / name)


def test_a_class_seen_only_in_test(tmp_path):
    test = write_reviews(tmp_path / "test.csv", [("fine", "Positive"), ("so so", "neutral")], ("Text", "Label"))
    with pytest.raises(DropAutError, match="test.csv, row 3: the label 'neutral' never occurs in the training data"):
        splits_of(write_reviews(tmp_path / "a.csv", ROWS), test_file=str(test))


def test_a_class_of_one_stays_in_train_and_a_tiny_validation_set_warns(tmp_path):
    with pytest.warns(UserWarning, match="validation set has only 12 examples"):
        splits = splits_of(
            write_reviews(tmp_path / "a.csv", [*ROWS, ("so so", "neutral")]),
            validation_fraction=0.3,
            max_train_samples=5,
        )
    assert [("so so", "neutral") in part for part in contents(splits)] == [True, False, False]


def test_samples_are_random_stratified_and_disjoint(tmp_path):
    path = write_reviews(tmp_path / "a.csv", [(f"text {i}", int(i >= 750)) for i in range(1000)])
    splits = splits_of(path, max_train_samples=200, max_eval_samples=60, max_test_samples=80)
    parts = (splits.train, splits.validation, splits.test)
    assert [np.bincount(part.labels).tolist() for part in parts] == [[150, 50], [45, 15], [60, 20]]
    assert len({index for part in parts for index in part.indices}) == 340
    assert np.ptp(splits.train.indices[splits.train.labels == 0]) > 600


@given(counts=st.lists(st.integers(1, 60), min_size=1, max_size=6), share=st.floats(0, 1), seed=st.integers(0, 99))
def test_any_prefix_of_the_order_is_stratified(counts, share, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    order = stratified_order(labels, np.random.default_rng(seed))
    assert sorted(order) == list(range(len(labels)))
    size = max(len(counts), round(share * len(labels)))
    taken = np.bincount(labels[order[:size]], minlength=len(counts))
    assert taken.min() >= 1
    assert np.abs(taken - np.array(counts) * size / len(labels)).max() <= len(counts)


def test_folders_of_splits(tmp_path):
    (tmp_path / "csv").mkdir()
    for name, count in (("train", 40), ("dev", 6), ("Test", 8)):
        write_reviews(tmp_path / "csv" / f"{name}.csv", review_rows(count))
    splits = load_splits(DataSettings(dataset_name=str(tmp_path / "csv")), 0)
    assert (len(splits.train), len(splits.validation), len(splits.test)) == (40, 6, 8)

    def shard(labels):
        rows = Dataset.from_dict({"text": [f"text {number}" for number in range(len(labels))], "label": labels})
        return rows.cast_column("label", ClassLabel(names=["worse", "better"]))

    hidden_test = DatasetDict(train=shard([1, 0] * 20), test=shard([-1] * 9))
    hidden_test.save_to_disk(tmp_path / "saved")
    for name, rows in hidden_test.items():
        rows.to_parquet(tmp_path / "shards" / f"{name}-00000-of-00001.parquet")
    for folder in ("saved", "shards"):
        splits = load_splits(DataSettings(dataset_name=str(tmp_path / folder)), 0)
        assert (splits.classes, len(splits.train), len(splits.test)) == (["worse", "better"], 32, 4)


def test_rows_whose_class_is_withheld_are_left_out_and_counted(tmp_path):
    rows = Dataset.from_dict({"text": [f"text {number}" for number in range(30)], "label": [-1, 0, 1] * 10})
    rows.cast_column("label", ClassLabel(names=["worse", "better"])).to_parquet(path := tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match="10 rows of class -1 are left out"):
        splits = splits_of(path, test_file=str(path))
    assert contents(splits)[2][:3] == [("text 1", "worse"), ("text 2", "better"), ("text 4", "worse")]
    assert len(splits.train) + len(splits.validation) == 20
    assert splits.test.table.where(2).endswith("row 5")


@pytest.mark.parametrize("texts", [('"so they said', 'a screen of 13"'), ('"Great" film', 'the "end')])
def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path, texts):
    rows = [(texts[0], "negative"), *review_rows(30), (texts[1], "positive")]
    (tmp_path / "a.tsv").write_text("".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *rows]))
    assert sorted(row for part in contents(splits_of(tmp_path / "a.tsv")) for row in part) == sorted(rows)


def test_two_files_for_one_split_are_refused(tmp_path):
    write_reviews(tmp_path / "train.csv")
    (tmp_path / "train.jsonl").write_text('{"text": "x", "label": 1}')
    with pytest.raises(DropAutError, match="both train.csv and train.jsonl"):
        load_splits(DataSettings(dataset_name=str(tmp_path)), 0)


def test_text_shards_are_read_as_one_file_is(tmp_path):
    for number in (1, 2):
        write_reviews(tmp_path / f"train_{number}.csv", [("NA", label) for label in ("007", "042") * 10])
    splits = load_splits(DataSettings(dataset_name=str(tmp_path), split_copies=True), 0)
    assert {row for part in contents(splits) for row in part} == {("NA", "007"), ("NA", "042")}
    assert splits.train.table.where(20).endswith("train_2.csv, row 2")


@pytest.mark.parametrize("rows", [[("x", "long " * 9999)] * 30, [("x", ["long"] * 9999)] * 30])
def test_an_error_is_short(tmp_path, rows):
    with pytest.raises(DropAutError) as error:
        splits_of(write_reviews(tmp_path / "a.csv", rows))
    assert len(str(error.value)) < 400
