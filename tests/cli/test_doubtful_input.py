"""Rows and folders that would be misread in silence, and errors that must name the right row."""

import json
import shutil
import tracemalloc

import pytest
from PIL import Image
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from helpers import cli, error_of, results_of, write_reviews
from hf_dropaut import DropAutError
from hf_dropaut.cli.data.formats import read_rows
from hf_dropaut.cli.data.image_folders import class_rows
from hf_dropaut.cli.data.records import MAX_LINE_CHARACTERS, FileOptions
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.tasks import infer_task, task_named

pytestmark = pytest.mark.filterwarnings("ignore:The validation set has only")


def with_labels(path, labels):
    return write_reviews(path, [(f"text number {number}", label) for number, label in enumerate(labels)])


def splits_of(path, task=None):
    settings = DataSettings(train_file=str(path))
    return (task_named(task) if task else infer_task(settings)).splits(settings, 0)


@pytest.mark.parametrize(
    ("classes", "marker"), [((0, 1), -1), (("bad", "good"), -1), ((1.0, 2.0), -1.0), ((0, 1), -100)]
)
def test_a_rare_mark_for_no_label_is_a_class_only_on_request(tmp_path, classes, marker):
    path = with_labels(tmp_path / "a.csv", [*classes * 30, marker, marker])
    with pytest.raises(DropAutError, match=f"row 62: the rare label {int(marker)} may mark"):
        splits_of(path)
    with pytest.warns(UserWarning, match="row 62: .* is taken for a class"):
        assert len(splits_of(path, "classification").classes) == 3


@pytest.mark.parametrize("labels", [[-1, 0, 1] * 20, [1] * 60 + [-1] * 2, [-2, 0, 1] * 20 + [-1] * 2])
def test_minus_1_on_a_scale_is_a_class(tmp_path, recwarn, labels):
    assert "-1" in splits_of(with_labels(tmp_path / "a.csv", labels)).classes
    assert not [warning for warning in recwarn if "class" in str(warning.message)]


@pytest.mark.parametrize("gap", ["NA", "#N/A", "unknown", "1,234"])
def test_a_gap_among_decimal_targets_is_blamed_on_its_own_row(tmp_path, gap):
    targets = [gap if number == 20 else number / 8 + 0.01 for number in range(40)]
    with pytest.raises(DropAutError, match=f"row 22: the target '{gap}'"):
        splits_of(with_labels(tmp_path / "a.csv", targets))


@pytest.mark.parametrize(
    "text",
    [
        'text,label\n"so,a\n\nz,c\n13",b\nx,a\ny,c\n',
        'text; label\n"so; a\n13"; b\nx; a\n',
        'label,text\na,"so\nb,13"\nb,x\n',
        'text,value\n"so,0.25\n13",1.5\nx,2.5\n',
        'id,text\n1,"so\n2,z\n3,13"\n4,x\n',
    ],
)
def test_paired_stray_quotes_are_refused(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DropAutError, match="row 2: a quote joins"):
        list(read_rows(tmp_path / "a.csv", FileOptions()))


def test_prose_that_ends_a_line_like_a_row_is_one_cell(tmp_path):
    rows = [("It cost 1,000\nin all", "0"), ("Marks, 1\nof 5", "1"), ("plain", "1")]
    found = read_rows(write_reviews(tmp_path / "a.csv", rows), FileOptions())
    assert [(row["text"], row["label"]) for row in found] == rows


@pytest.mark.parametrize(("source", "target"), [(".", "pets"), (".", "old/2020"), ("cat", "cat - Copy")])
def test_a_copy_of_class_folders_is_no_class(tmp_path, source, target):
    root = tmp_path / "pets"
    for shade, name in enumerate(["cat/1.png", "cat/2.png", "dog/1.png", "dog/indoors/2.png"]):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(root / name)
    assert [row["label"] for row in class_rows(root)] == ["cat", "cat", "dog", "dog"]
    shutil.copytree(shutil.copytree(root / source, tmp_path / "copy"), root / target)
    with pytest.raises(DropAutError, match=f"pets.{target.partition('/')[0]} .*copy"):
        list(class_rows(root))


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.csv", "text\n"), ("a.txt", "a\n")]
)
def test_an_endless_line_is_refused_before_it_is_read(tmp_path, name, start):
    (tmp_path / name).write_text(start + "x" * 5 * MAX_LINE_CHARACTERS)
    tracemalloc.start()
    with pytest.raises(DropAutError, match="row 2: the line is over the limit"):
        list(read_rows(tmp_path / name, FileOptions()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * MAX_LINE_CHARACTERS


def test_predict_names_a_text_that_is_too_long_or_empty(tmp_path, text_run, capsys):
    def file_with(text):
        rows = ({"text": text if number == 5 else "good"} for number in range(1, 9))
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / "a.jsonl"

    assert "row 5: the text is over the limit" in error_of(capsys, "predict", text_run, file_with("good " * 201_000))
    for blank in (None, " "):
        assert cli("predict", text_run, file_with(blank)) == 0
        assert "row 5: the text is empty" in capsys.readouterr().err
    assert cli("predict", text_run, "good", "") == 0
    assert "input 2: the text is empty" in capsys.readouterr().err


def test_predict_gives_the_one_output_of_a_reranker_as_it_is(tmp_path, text_run, capsys):
    options = {"num_labels": 1, "problem_type": None, "ignore_mismatched_sizes": True}
    model = AutoModelForSequenceClassification.from_pretrained(text_run, **options)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    capsys.readouterr()
    assert cli("predict", tmp_path, "film", "--text_pair", "good") == 0
    logit = model(**tokenizer(["film"], ["good"], return_tensors="pt")).logits.item()
    assert json.loads(capsys.readouterr().out) == {"input": "film", "value": pytest.approx(logit, abs=1e-5)}


@pytest.mark.parametrize("made_with", [{"test_all_tokens": {}}, {"learned_checksum": "0"}], ids=["skipping", "a file"])
def test_coverage_needs_the_model_that_its_thresholds_were_made_with(tmp_path, text_run, capsys, made_with):
    folder = shutil.copytree(text_run, tmp_path / "run")
    (folder / "results.json").write_text(json.dumps(results_of(folder) | made_with))
    assert "own dropaut.safetensors" in error_of(capsys, "predict", folder, "good", "--coverage", 0.8)
