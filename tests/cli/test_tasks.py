"""Each task from end to end: train, reload, predict, export. test_hub.py pushes them."""

import json

import numpy as np
import pytest
import torch
import transformers
from datasets import ClassLabel, Dataset, List
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer, pipeline

from helpers import IMAGE_FLAGS, TEXT_FLAGS, TINY_BERT, cli, error_of, results_of, train, weights_of
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.tasks import infer_task, load_trained, task_named
from hf_dropaut.cli.tasks.entities import entities, read_tags, spans, words_in
from hf_dropaut.cli.training.known_classes import keep_known_rows
from hf_dropaut.cli.training.settings import TrainSettings
from hf_dropaut.cli.training.setup import build_model, set_up
from task_data import TASKS, write_task

FLAGS = (
    *TEXT_FLAGS,
    "--learning_rate",
    2e-3,
    "--config_overrides",
    json.dumps(
        TINY_BERT | {"initializer_range": 0.1, "hidden_dropout_prob": 0.01, "attention_probs_dropout_prob": 0.0}
    ),
)


def predicted(capsys, folder, *words):
    capsys.readouterr()
    assert cli("predict", folder, *words) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name in TASKS:
        epochs = 24 if name == "regression" else 12
        train(folder / name, *FLAGS, "--num_train_epochs", epochs, "--train_file", write_task(folder, name))
    return folder


@pytest.mark.parametrize(
    ("name", "metric", "low", "high"),
    [
        ("multi-label", "f1", 0.9, 1),
        ("regression", "rmse", 0, 300),
        ("token-classification", "f1", 0.9, 1),
        ("causal-lm", "perplexity", 1, 6),
    ],
)
def test_a_task_is_inferred_learned_and_exported(runs, tmp_path, capsys, name, metric, low, high):
    results = results_of(runs / name)
    assert (results["run"]["task"], load_trained(str(runs / name))[0].name) == (name, name)
    assert load_trained(str(next((runs / name).glob("checkpoint-*"))))[0].name == name
    assert low <= results[f"test_{metric}"] <= high
    assert cli("export", runs / name, tmp_path) == 0
    assert predicted(capsys, tmp_path, "red fox") == predicted(capsys, runs / name, "red fox")
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.eval_results[0].metric_type == metric
    exec(card.text.split("```python\n")[1].split("```")[0].replace("path/to/model", str(tmp_path)), {})
    assert capsys.readouterr().out.startswith("[")


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_task_predicts_for_its_own_file(runs, tmp_path, name, suffix):
    target = tmp_path / f"out.{suffix}"
    source = write_task(tmp_path, name, 20)
    for flags in ((), ("--overwrite_output_file", *["--samples", 2] * (name != "causal-lm"))):
        assert cli("predict", runs / name, "--input_file", source, "--output_file", target, *flags) == 0
    rows = (Dataset.from_csv if suffix == "csv" else Dataset.from_parquet)(str(target))
    assert (len(rows), "prediction" in rows.column_names) == (20, True)


def test_the_predictions_are_those_of_a_stock_pipeline(runs, capsys):
    labels = predicted(capsys, runs / "multi-label", "red fox")
    piped = pipeline("text-classification", model=str(runs / "multi-label"))("red fox", top_k=None)
    assert labels["labels"] == ["animal", "colour"]
    assert labels["probabilities"] == pytest.approx({row["label"]: row["score"] for row in piped}, abs=1e-5)

    value = predicted(capsys, runs / "regression", "the red fox")["value"]
    assert value == pytest.approx(13_000.5, abs=400)
    assert pipeline("text-classification", model=str(runs / "regression"))("the red fox")[0]["score"] == pytest.approx(
        value
    )
    assert predicted(capsys, runs / "regression", "the red fox", "--samples", 8)["standard_deviation"] > 0

    tags = predicted(capsys, runs / "token-classification", "the red fox " + "the " * 30)
    assert (tags["tags"][:3], tags["tags"][-1], len(tags["words"])) == (["O", "B-COLOUR", "B-ANIMAL"], None, 33)


def test_a_language_model_cannot_see_what_it_predicts(runs):
    model = load_trained(str(runs / "causal-lm"))[1]
    first, second = (model(torch.tensor([[2, 7, 8, last]])).logits[0, :3] for last in (9, 10))
    torch.testing.assert_close(first, second)


def test_spans():
    tags = ["B-A", "I-A", "O", "I-A", "I-B", "B-B", "E-B", "I-B", "NOUN", "NOUN"]
    assert spans(tags, read_tags(tags)) == {
        (0, 1, "A"),
        (3, 3, "A"),
        (4, 4, "B"),
        (5, 6, "B"),
        (7, 7, "B"),
        (8, 8, "NOUN"),
        (9, 9, "NOUN"),
    }


@pytest.mark.parametrize(
    ("tags", "found"),
    [
        ("B-A M-A M-A E-A S-A O", {(0, 3, "A"), (4, 4, "A")}),
        ("B I O B B_A I_A", {(0, 1, "ENTITY"), (3, 3, "ENTITY"), (4, 5, "A")}),
        ("B M E S", {(0, 2, "ENTITY"), (3, 3, "ENTITY")}),
        ("N B E", {(0, 0, "N"), (1, 1, "B"), (2, 2, "E")}),
    ],
)
def test_other_schemes_of_tags(tags, found):
    assert spans(tags.split(), read_tags(tags.split())) == found


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('Ana\'s "Rio" (Peru),Lima.', 'Ana \'s " Rio " ( Peru ) , Lima .'),
        ("Dr. O'Neil, U.S. e-mail: 1,200.5!", "Dr. O'Neil , U.S. e-mail : 1,200.5 !"),
        ("Acme Inc. , it is", "Acme Inc. , it is"),
        ("去北京。", "去 北 京 。"),
        ("去 北京。", "去 北京 。"),
    ],
)
def test_punctuation_in_a_plain_text_is_a_word_of_its_own(text, words):
    assert words_in(text) == words.split()


@pytest.mark.filterwarnings("ignore:The validation set")
def test_a_taggers_score_counts_the_words_past_the_limit(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,tags\na \u200b a a a a,B-X O O B-X I-X B-X", encoding="utf-8")
    task = task_named("token-classification")
    config = BertConfig()
    splits = task.splits(DataSettings(None, None, *[str(path)] * 3), 0)
    task.configure(config, splits)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    tokenizer = BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=5)
    model = constant_model(config, torch.eye(3)[None, [0, 1, 0, 1, 0]])
    (rows,) = task.measurements(model, task.examples(splits.test, tokenizer, ()), [np.array([0])])
    scores = task.summarise(rows.numpy())
    assert (scores["precision"], scores["recall"], scores["word_accuracy"]) == pytest.approx((1 / 2, 1 / 3, 3 / 6))


@pytest.mark.parametrize("classes", ["cat Dog owl", "cat owl", "ant cat Dog owl", "ant owl yak"])
@pytest.mark.parametrize(
    ("task", "head", "row"),
    [
        ("classification", "SequenceClassification", lambda name: {"text": "a", "label": name}),
        ("multi-label", "SequenceClassification", lambda name: {"text": "a", "labels": [name]}),
        ("token-classification", "TokenClassification", lambda name: {"tokens": ["a"], "tags": [name]}),
    ],
)
@pytest.mark.filterwarnings("ignore:The validation set")
def test_a_known_class_keeps_its_row_and_a_new_one_gets_a_new_row(tmp_path, task, head, row, classes):
    known = ["owl", "DOG", "cat"]
    saved = getattr(transformers, f"BertFor{head}")(BertConfig(**TINY_BERT, id2label=dict(enumerate(known))))
    for parameter in saved.classifier.parameters():
        torch.nn.init.uniform_(parameter, 1, 2)
    saved.save_pretrained(tmp_path)
    BertTokenizer({word: index for index, word in enumerate(["[PAD]", "[UNK]", "a"])}).save_pretrained(tmp_path)
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row(name)) for name in classes.split()))
    files = dict.fromkeys(("train_file", "validation_file", "test_file"), str(path))
    model = build_model(set_up(TrainSettings(**files, task=task, model_name_or_path=str(tmp_path))), None)
    for index, name in model.config.id2label.items():
        weight, bias = model.classifier.weight[index], model.classifier.bias[index]
        if name in ("ant", "yak"):
            assert (float(bias), float(weight.std())) == pytest.approx((0, 0.02), abs=0.01)
        else:
            old = known.index(name.replace("Dog", "DOG"))
            assert torch.equal(weight, saved.classifier.weight[old])
            assert bias == saved.classifier.bias[old]


def test_a_few_names_of_a_large_head_that_agree_by_chance_keep_no_row():
    def load(config):
        pytest.fail("the trained head was read")

    keep_known_rows(None, ["ant", "bee", "cow"], ["bee", *map(str, range(99))], load)


def labels_of(tmp_path, task, text, **options):
    (path := tmp_path / "a.csv").write_text(text)
    splits = task_named(task).splits(DataSettings(None, None, str(path), str(path), str(path), **options), 0)
    return splits.classes, [row.tolist() for row in splits.train.labels]


@pytest.mark.filterwarnings("ignore:The validation set")
@pytest.mark.parametrize(
    "text",
    [
        'text,labels\nx,"a, b"\ny,\nz,b',
        "text,labels\nx,b|a\ny,[]\nz,['b']",
        'text,labels\nx,[\'a\' \'b\']\ny,[]\nz,"[""b""]"',
        "text,a,b\nx,1,TRUE\ny,0,0\nz,0,1.0",
    ],
)
def test_the_forms_of_several_labels_agree(tmp_path, text):
    assert labels_of(tmp_path, "multi-label", text) == (["a", "b"], [[0, 1], [], [1]])


@pytest.mark.filterwarnings("ignore:The validation set")
def test_decimal_commas_and_tags_with_spaces(tmp_path):
    assert labels_of(tmp_path, "regression", "text;label\nx;1,5\ny;-2\nx;1.200,5\nx;1,200.5\nx;1 200\nx;1.200")[
        1
    ] == pytest.approx([1.5, -2, 1200.5, 1200.5, 1200, 1.2])
    assert labels_of(tmp_path, "token-classification", "text,tags\na b,O B-X") == (["O", "B-X"], [[0, 1]])


def test_tags_as_class_ids(tmp_path):
    rows = Dataset.from_dict(
        {"tokens": [["a", str(n)] for n in range(30)], "pos_tags": [[0, 0]] * 30, "ner_tags": [[1, 0]] * 30}
    )
    rows.cast_column("ner_tags", List(ClassLabel(names=["O", "B-X", "I-X"]))).to_parquet(tmp_path / "a.parquet")
    settings = DataSettings(train_file=str(tmp_path / "a.parquet"))
    with pytest.warns(UserWarning, match="validation set"):
        splits = infer_task(settings).splits(settings, 0)
    assert (splits.classes, splits.train.labels[0].tolist()) == (["O", "B-X", "I-X"], [1, 0])


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        ("regression", "text;label\nx;1,234\ny;2", "row 2: the target '1,234' is not a plain number"),
        ("regression", "text,label\nx,1.5\ny,2\nz,2\nTotal,5.5", "row 5: this is the sum"),
        ("regression", "text,label\nx,1.5\ny,NaN", "row 3"),
        ("token-classification", "text,tags\na b,O B-X\nc d,O", "row 3: it has 2 words and 1 tags"),
        ("token-classification", "text,tags\na b,O B-X\nc d,o B-X", "'O' and 'o' differ only in case"),
        (None, "text,label\n" + "x,1\ny,0\n" * 9 + "z,0.5", "--task regression"),
        (None, "text,label\n" + "x,a\ny,b\nz,a|b\n" * 9, "--task multi-label"),
    ],
)
def test_doubtful_data_are_refused_with_the_remedy(tmp_path, capsys, task, text, message):
    (tmp_path / "a.csv").write_text(text)
    flags = ("--train_file", tmp_path / "a.csv", "--output_dir", tmp_path / "run", *["--task", task] * bool(task))
    assert message in error_of(capsys, "train", *TEXT_FLAGS, *flags)


@pytest.mark.parametrize("name", [*TASKS, "classification"])
def test_lora_changes_the_linear_layers_and_leaves_a_whole_model(runs, text_run, reviews, tmp_path, capsys, name):
    base, data = (text_run, reviews) if name == "classification" else (runs / name, write_task(tmp_path, name))
    flags = ("--model_name_or_path", base, "--train_file", data, "--lora", "--max_steps", 6, "--learning_rate", 1e-3)
    assert train(tmp_path / "run", *flags, "--max_length", 24, "--no_scale_vectors")["run"]["lora"]
    before, after = weights_of(base), weights_of(tmp_path / "run")
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert before.keys() == after.keys()
    assert "bert.encoder.layer.0.attention.self.query.weight" in changed
    assert not {"bert.embeddings.word_embeddings.weight", "bert.encoder.layer.0.attention.self.query.bias"} & changed
    assert ("classifier.weight" in changed) == (name != "causal-lm")
    assert cli("export", tmp_path / "run", tmp_path / "plain") == 0
    assert predicted(capsys, tmp_path / "plain", "red fox") == predicted(capsys, tmp_path / "run", "red fox")


@pytest.mark.parametrize("name", ["classification", "multi-label", "regression", "token-classification"])
def test_samples_add_uncertainty_and_change_nothing_else(runs, text_run, capsys, name):
    folder = text_run if name == "classification" else runs / name
    plain, sampled = (predicted(capsys, folder, "the red fox", *flags) for flags in ((), ("--samples", 3)))
    added = {"standard_deviation"} if name == "regression" else {"predictive_entropy", "mutual_information"}
    assert {key: value for key, value in sampled.items() if key not in added} == plain
    assert added < sampled.keys()


def test_entities_are_spans_of_the_text(runs, capsys):
    text = " to  New York\tor York"
    found = entities(text, text.split(), {(1, 2, "LOC"), (4, 4, "ORG")}, [1, 0.5, 1, None, 0.25])
    assert [tuple(entity.values()) for entity in found] == [
        ("LOC", "New York", 5, 13, 1, 2, 0.75),
        ("ORG", "York", 17, 21, 4, 4, 0.25),
    ]
    found = predicted(capsys, runs / "token-classification", "the  red fox!")["entities"][:2]
    assert [(entity["label"], entity["start"], entity["end"]) for entity in found] == [
        ("COLOUR", 5, 8),
        ("ANIMAL", 9, 12),
    ]


def constant_model(config, logits):
    model = torch.nn.Module()
    model.config = config
    model.forward = lambda **inputs: {"logits": logits}
    return model


@pytest.mark.filterwarnings("ignore:The validation set")
@pytest.mark.parametrize(("names", "f1"), [(None, 2 / 3), (["B-X", "I-X", "O"], 0)])
def test_numeric_tags_count_no_outside_word_as_an_entity(tmp_path, recwarn, names, f1):
    (path := tmp_path / "a.csv").write_text("text,tags\na b c d e,2 0 1 2 2")
    task = task_named("token-classification")
    config = BertConfig()
    task.configure(config, task.splits(DataSettings(None, None, *[str(path)] * 3, tag_names=names), 0))
    assert any("--tag_names" in str(warning.message) for warning in recwarn) == (names is None)
    model = constant_model(config, torch.eye(3)[None, [2, 0, 2, 2, 2]])
    scores = task.summarise(task.measure(model, {"labels": torch.tensor([[2, 0, 1, 2, 2]])}, 0).numpy())
    assert (scores["f1"], scores["word_accuracy"]) == pytest.approx((f1, 0.8))


@given(rows=st.integers(1, 300), size=st.integers(2, 70), seed=st.integers(0, 99))
def test_multi_label_metrics_are_those_of_scikit_learn(rows, size, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(rows, size, generator=generator) - 1.5
    true = logits + torch.randn(rows, size, generator=generator) / 4 > 0
    task = task_named("multi-label")
    measured = task.measure(constant_model(None, logits), {"labels": true.float()}, 0)
    scores = task.summarise(measured.numpy())
    assert measured.shape[1] <= 4 + size / 16
    assert scores["exact_match"] == pytest.approx(accuracy_score(true, logits > 0))
    for name, average in {"f1": "micro", "macro_f1": "macro"}.items():
        assert scores[name] == pytest.approx(f1_score(true, logits > 0, average=average, zero_division=0))


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_regression_keeps_its_values_when_it_is_finished_also_in_bf16(has_bias):
    config = BertConfig(**TINY_BERT, num_labels=1, target_scale=[250_300.0, 50.0])
    model = BertForSequenceClassification(config).eval()
    model.classifier = torch.nn.Linear(config.hidden_size, 1, bias=has_bias)
    task = task_named("regression")
    batch = {"input_ids": torch.randint(200, (4, 5)), "labels": torch.zeros(4)}
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        before = task.measure(model, batch, 0)
        task.finish(model)
        torch.testing.assert_close(task.measure(model, batch, 0), before, rtol=0, atol=0.5)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("regression", ("--augmentation", "flip")),
        ("regression", ("--no_image_normalization",)),
        ("regression", ("--tag_names", "O")),
        ("regression", ("--sheet", "Data")),
        ("regression", ("--header", "no")),
        ("regression", ("--txt_format", "lines")),
        ("regression", ("--dataset_config_name", "en")),
        ("token-classification", ("--text_pair_column", "tokens")),
        ("token-classification", ("--image_column", "tokens")),
        (None, ("--max_length", 8)),
        (None, ("--clean_text",)),
    ],
)
def test_a_data_flag_that_would_be_ignored_is_refused(tmp_path, capsys, task, flags):
    data = (*TEXT_FLAGS, "--task", task, "--train_file", write_task(tmp_path, task, 30)) if task else IMAGE_FLAGS
    assert f"{flags[0]} would have no effect" in error_of(
        capsys, "train", *data, *flags, "--output_dir", tmp_path / "run"
    )
