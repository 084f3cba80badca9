"""Tables without a header, the kinds of .txt file, CoNLL, pandas' JSON, and workbooks of several sheets."""

import json

import openpyxl
import pandas as pd
import pytest

from helpers import write_reviews
from hf_dropaut import DropAutError
from hf_dropaut.cli.data.formats import read_rows
from hf_dropaut.cli.data.records import ROW, FileOptions
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.tasks import infer_task, task_named

pytestmark = pytest.mark.filterwarnings("ignore:The validation set has only")
ROWS = [(f"well, film {number}, at last", ("bad", "good")[number % 2]) for number in range(30)]


def rows_in(path, text=None, **options):
    if text is not None:
        path.write_text(text, encoding="utf-8")
    return [
        {name: cell for name, cell in row.items() if name != ROW} for row in read_rows(path, FileOptions(**options))
    ]


def inferred(path, **options):
    settings = DataSettings(train_file=str(path), **options)
    task = infer_task(settings)
    return task.name, task.splits(settings, 0)


def test_no_line_break_in_a_cell_makes_a_valid_csv_invalid(tmp_path, recwarn):
    letter = "Dear all,\n\nFirst, the plot.\nFirst, again.\nFirst, too.\nFirst, more.\n\nYours,\nme"
    rows = [*ROWS, (letter, "bad"), ("a;b\nlabel;c", "good")]
    assert [tuple(row.values()) for row in rows_in(write_reviews(tmp_path / "a.csv", rows))] == rows
    assert not recwarn


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("b.csv", ";"), ("a.tsv", "\t"), ("a.txt", "\t")])
def test_a_file_without_a_header_is_read_whole(tmp_path, name, delimiter):
    path = write_reviews(tmp_path / name, ROWS[1:], ROWS[0], delimiter=delimiter)
    short = write_reviews(tmp_path / f"short-{name}", ROWS[1:2], ROWS[0], delimiter=delimiter)
    task, splits = inferred(path, test_file=str(short))
    assert (task, splits.classes, splits.train.columns.inputs) == ("classification", ["bad", "good"], ("0",))
    assert (len(splits.train) + len(splits.validation), len(splits.test)) == (30, 2)


@pytest.mark.parametrize(
    ("text", "options", "first"),
    [
        ("fine,3.5\npoor,1.25\n", {}, {"0": "fine", "1": "3.5"}),
        ("it broke,question\nhow,bug\nwhy,question\n", {}, {"0": "it broke", "1": "question"}),
        ("message,spam\nhello,ham\nbuy,spam\n", {}, {"message": "hello", "spam": "ham"}),
        (",0,1\n0,fine,1\n1,poor,0\n", {}, {"0": "fine", "1": "1"}),
        ("What did you think of it?,stars\nfine,3\n", {}, {"What did you think of it?": "fine", "stars": "3"}),
        ("What did you think of it?,label\nfine,a\n", {}, {"What did you think of it?": "fine", "label": "a"}),
        ("Frage,Antwort\nwie,so\n", {}, {"Frage": "wie", "Antwort": "so"}),
        ("Frage,Antwort\nwie,so\n", {"header": False}, {"0": "Frage", "1": "Antwort"}),
        ("Frage,Antwort\nwie,so\n", {"columns": ("1",)}, {"0": "Frage", "1": "Antwort"}),
        ("Ware,2024\nTee,7\n", {"columns": ("2024",)}, {"Ware": "Tee", "2024": "7"}),
        ("Ware,2024\nTee,7\n", {"header": True}, {"Ware": "Tee", "2024": "7"}),
        ("review\ngood; very good\n", {}, {"review": "good; very good"}),
    ],
)
def test_what_shows_whether_the_first_row_is_a_header(tmp_path, text, options, first):
    assert rows_in(tmp_path / "a.csv", text, **options)[0] == first


@pytest.mark.parametrize(
    "first",
    [
        ("I want my money back", "refund"),
        ("why so late?", "question"),
        ("a.png", "owl"),
        ("我的卡被扣了两次钱", "账单"),
    ],
)
def test_a_first_row_of_a_rare_class_is_not_taken_for_a_header(tmp_path, first):
    path = write_reviews(tmp_path / "a.csv", ROWS, first)
    with pytest.raises(DropAutError, match="whether the first row.*--header no"):
        rows_in(path)
    assert len(rows_in(path, header=False)) == 31


def test_numbered_columns_that_are_ambiguous_are_shown_and_can_be_named(tmp_path):
    rows = [(f"source{number % 3}", number % 2, text) for number, (text, _) in enumerate(ROWS)]
    path = write_reviews(tmp_path / "a.tsv", rows[1:], rows[0], delimiter="\t")
    with pytest.raises(DropAutError, match="--label_column. With no header .* 0 is 'source0', 1 is '0'"):
        inferred(path)
    assert inferred(path, label_column="1", text_column="2")[1].classes == ["0", "1"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_byte_order_mark_is_no_part_of_the_header(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("\ufeffavis\tnote\ntrès bon\tbien\n".encode("utf-16-le"))
    assert rows_in(tmp_path / "a.txt", encoding=encoding) == [{"avis": "très bon", "note": "bien"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Ana B-PER\n# O\n\n# O\nRio B-LOC\n"),
        ("a.txt", "# id = 1\nAna\tB-PER\r\n#\tO\r\n\t\r\n\r\n#\tO\r\nRio\tB-LOC"),
        ("a.txt", "-DOCSTART- -X- -X- O\n\nAna NNP B-NP B-PER\n# SYM O O\n\n# SYM O O\nRio NNP B-NP B-LOC\n\n"),
        ("a.conll", "Ana  B-PER\n#  O\n\n#  O\nRio  B-LOC\n"),
        ("a.tsv", "Wort\tMarke\nAna\tB-PER\n#\tO\n\t\n#\tO\n\tO\nRio\tB-LOC\n"),
        ("a.csv", "word;tag\r\nAna;B-PER\r\n#;O\r\n;\r\n#;O\r\nRio;B-LOC\r\n"),
        ("a.txt", '"Ana"\t"B-PER"\n"#"\t"O"\n\n"#"\t"O"\n"Rio"\t"B-LOC"\n'),
        ("a.tsv", "Ana,B-PER\n#,O\n,\n#,O\nRio,B-LOC\n"),
        ("a.bio", "B-PER Ana\nO #\nO \n\nO #\nB-LOC Rio\n"),
        ("a.iob2", "1\tAna\tB-PER\t-\n2\t#\tO\t-\n\n1\t#\tO\t-\n2\tRio\tB-LOC\tme\n"),
        ("a.conll", "Ana B-PER B-NP\n# O O\n\n# O O\nRio B-LOC B-NP\n"),
    ],
)
def test_the_forms_of_conll_agree(tmp_path, name, text):
    found = [(row["tokens"], row["tags"]) for row in rows_in(tmp_path / name, text)]
    assert found == [(["Ana", "#"], ["B-PER", "O"]), (["#", "Rio"], ["O", "B-LOC"])]


def test_of_two_columns_of_entities_the_fuller_is_read_unless_a_flag_names_the_other(tmp_path):
    with pytest.warns(UserWarning, match="--label_column"):
        (row,) = rows_in(tmp_path / "a.conll", '1\tFC\tB-ORG\tO\n2\tRio\tI-ORG\tB-LOC\n3\t""""\tO\tO\n')
    assert (row["tokens"], row["tags"]) == (["FC", "Rio", '"'], ["B-ORG", "I-ORG", "O"])
    (row,) = rows_in(tmp_path / "a.conll", columns=("1", "3"))
    assert (row["1"][0], row["3"]) == ("FC", ["O", "B-LOC", "O"])


def test_words_with_tags_are_not_classified_one_by_one_unasked(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text("".join(f"the\tDET\nword{number}\tNOUN\n\n" for number in range(30)))
    assert inferred(path)[0] == "token-classification"
    path.write_text("".join(f"a{number}\tDET\nword{number}\tNOUN\n\n" for number in range(30)))
    with pytest.raises(DropAutError, match="--txt_format conll or table"):
        inferred(path)
    assert inferred(path, txt_format="table")[0] == "classification"
    path.write_text("".join(f"a{number}\tO\nword{number}\tB-X\n" for number in range(30)))
    with pytest.raises(DropAutError, match="holds tags of words"):
        inferred(path)


@pytest.mark.parametrize("line", ["{text};{label}", "{label}|{text}", "{text}@{label}", "__label__{label} {text}"])
def test_labelled_lines_do_not_train_a_language_model_unasked(tmp_path, line):
    (path := tmp_path / "a.txt").write_text("\n".join(line.format(text=text, label=label) for text, label in ROWS))
    with pytest.raises(DropAutError, match="seem to hold labels.*--txt_format table.*--task causal-lm"):
        inferred(path)


def test_a_txt_file_with_a_header_and_commas_is_a_table(tmp_path):
    assert inferred(write_reviews(tmp_path / "a.txt", ROWS))[1].classes == ["bad", "good"]


def test_codes_that_are_one_number_stay_apart(tmp_path):
    codes = ["38", "38.0", "38.00", "41"]
    path = write_reviews(tmp_path / "a.csv", [(text, codes[number % 4]) for number, (text, _) in enumerate(ROWS)])
    with pytest.raises(DropAutError, match="38.0 and 38 are one number.*--task classification"):
        inferred(path)
    for task in ("classification", "multi-label"):
        assert sorted(task_named(task).splits(DataSettings(train_file=str(path)), 0).classes) == codes


def test_conll_u_gives_its_words_and_parts_of_speech(tmp_path):
    lines = [("1-2", "zum", "_"), ("1", "zu", "ADP"), ("2", "dem", "DET")]
    text = "# text = zum\n" + "".join(f"{id_}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for id_, word, tag in lines)
    (row,) = rows_in(tmp_path / "a.conllu", text)
    assert (row["tokens"], row["tags"]) == (["zu", "dem"], ["ADP", "DET"])


def test_a_txt_file_shows_its_task_unless_a_flag_says_otherwise(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("".join(f"the DET\nword{number} NOUN\n\n" for number in range(30)))
    assert inferred(path)[0] == "token-classification"
    assert inferred(path, txt_format="lines")[0] == "causal-lm"
    path.write_text(path.read_text() + "New York NOUN\n")
    with pytest.raises(DropAutError, match="line 91: it has 3 fields.*--txt_format lines"):
        inferred(path)
    path.write_text("".join(f"\tline {number}\nand {number}x\n\n" for number in range(30)))
    assert inferred(path)[0] == "causal-lm"


def test_a_file_of_labels_beside_one_of_texts_is_refused(tmp_path):
    (tmp_path / "train_x.txt").write_text("\n".join(text for text, _ in ROWS))
    (tmp_path / "train_y.txt").write_text("\n".join(label for _, label in ROWS))
    with pytest.raises(DropAutError, match="train_y.txt seems to hold labels"):
        infer_task(DataSettings(dataset_name=str(tmp_path)))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("indent", [0, 2])
def test_every_json_of_pandas_gives_its_rows(tmp_path, orient, indent):
    pd.DataFrame(ROWS, columns=["text", "label"]).to_json(tmp_path / "a.json", orient=orient, indent=indent)
    assert [(row["text"], row["label"]) for row in rows_in(tmp_path / "a.json")] == ROWS


def test_one_json_object_is_columns_or_one_row(tmp_path):
    assert rows_in(tmp_path / "a.json", '{"text": ["a", "b"]}') == [{"text": "a"}, {"text": "b"}]
    assert rows_in(tmp_path / "a.json", '{"tokens": ["a", "b"]}') == [{"tokens": ["a", "b"]}]
    with pytest.raises(DropAutError, match="not valid JSON"):
        rows_in(tmp_path / "a.json", '{"text": ["a", "b"], "label": [1]}')


def test_a_sheet_is_chosen_by_name_or_by_its_columns(tmp_path):
    book = openpyxl.Workbook()
    for title, rows in {"About": [["Survey"], ["Draft"]], "Answers": [["Remark"], ["fine"]]}.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert rows_in(path, sheet="answers") == rows_in(path, columns=("remark",)) == [{"Remark": "fine"}]
    for sheet in (None, "Data"):
        with pytest.raises(DropAutError, match="--sheet one of 'About', 'Answers'"):
            rows_in(path, sheet=sheet)
    book["Answers"]["B1"] = "label"
    book.save(path)
    assert rows_in(path) == [{"Remark": "fine", "label": None}]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.xlsx"])
def test_labels_stay_as_typed(tmp_path, name):
    sections = ["1.1", "1.10", "2", "2.5"]
    rows = [(text, sections[number % 4]) for number, (text, _) in enumerate(ROWS)]
    write_reviews(tmp_path / "a.csv", rows)
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": {json.dumps(t)}, "label": {y}}}\n' for t, y in rows))
    book = openpyxl.Workbook()
    book.active.append(["text", "label"])
    for text, label in rows:
        book.active.append([text, json.loads(label)])
        book.active.cell(book.active.max_row, 2).number_format = "0.00" if label == "1.10" else "General"
    book.save(tmp_path / "a.xlsx")
    assert task_named("classification").splits(DataSettings(train_file=str(tmp_path / name)), 0).classes == sections
    with pytest.raises(DropAutError, match="1.10 and 1.1 are two classes, but one number.*--task classification"):
        inferred(tmp_path / name)


def test_a_number_too_long_for_python_is_a_label_like_another(tmp_path):
    rows = [(text, ("1", "9" * 5000)[label == "good"]) for text, label in ROWS]
    for task in ("classification", "multi-label"):
        settings = DataSettings(train_file=str(write_reviews(tmp_path / "a.csv", rows)))
        assert set(task_named(task).splits(settings, 0).classes) == {"1", "9" * 5000}
