"""What `train` does for a pretrained model: a head start, and an averaged adapter."""

import random
import shutil

import pytest
import transformers as tf

from helpers import TINY_BERT, assert_same_tensors, cli, train, weights_of, write_reviews
from hf_dropaut.methods import average
from tiny_trainer import as_if_pretrained, pretrained_classifier, steered, topical_rows, topical_trainer

LETTERS = "abcdefghijklmnopqrst"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("topics"), random.Random(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]
    tf.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder / "base")
    pretrained_classifier().bert.save_pretrained(folder / "base")
    rows = [(" ".join(rng.choices(LETTERS[row % 10 :: 10], k=8)), f"topic {row % 10}") for row in range(400)]
    data = ("--train_file", write_reviews(folder / "topics.csv", rows), "--max_length", 12, "--mc_samples", 0)
    return ("--model_name_or_path", folder / "base", *data, "--num_train_epochs", 3, "--learning_rate", 1e-5)


def test_the_head_starts_from_a_probe_and_the_card_says_so(tmp_path, flags):
    started, stock = train(tmp_path / "started", *flags), train(tmp_path / "stock", *flags, "--no_head_start")
    assert started["test_accuracy"] > stock["test_accuracy"] + 0.3
    assert "linear probe" in (tmp_path / "started/README.md").read_text()
    assert "linear probe" not in (tmp_path / "stock/README.md").read_text()


def test_adapters_get_a_head_start_too(tmp_path, flags):
    results = train(tmp_path, *flags, "--lora")
    assert results["head_start"]["reason"] is None
    assert results["test_accuracy"] > 0.5


def test_a_trainer_reports_the_same_methods(tmp_path, flags):
    results = train(tmp_path / "run", *flags, "--validation_fraction", 0.2, "--no_scale_vectors")
    steering = steered(topical_trainer(tmp_path, parts={"eval_dataset": topical_rows(96, 1)}))
    assert list(results["methods"]) == list(steering.results) == ["dropout", "head_start", "calibration"]
    assert results["dropout"]["plan"] == steering.results["dropout"].plan == "pretrained"
    assert results["head_start"]["reason"] is steering.results["head_start"].reason is None
    card = (tmp_path / "run/README.md").read_text()
    assert "guided the dropout" not in card
    assert "dropout came from" not in card


def test_a_language_models_mean_adapter_replaces_the_best_epochs(tmp_path, flags, monkeypatch):
    monkeypatch.setattr(average, "_is_clearly_lower", lambda before, after: True)
    tf.AutoTokenizer.from_pretrained(flags[1], eos_token="[SEP]").save_pretrained(tmp_path / "base")
    as_if_pretrained(tf.LlamaForCausalLM(tf.LlamaConfig(**TINY_BERT))).save_pretrained(tmp_path / "base")
    rng = random.Random(0)
    (tmp_path / "texts.txt").write_text("".join(" ".join(rng.choices(LETTERS, k=8)) + "\n" for _ in range(100)))
    flags = ("--model_name_or_path", tmp_path / "base", "--train_file", tmp_path / "texts.txt", "--lora")
    flags += ("--max_steps", 10, "--per_device_eval_batch_size", 1, "--learning_rate", 0.01)
    averaged, best = train(tmp_path / "mean", *flags), train(tmp_path / "best", *flags, "--no_average")
    assert (averaged["average"]["steps"], best["average"]) == (7, None)
    assert averaged["validation_log_loss"] == pytest.approx(averaged["average"]["loss_after"], abs=1e-4)
    assert best["validation_log_loss"] == pytest.approx(averaged["average"]["loss_before"], abs=1e-4)
    assert averaged["validation_log_loss"] != best["validation_log_loss"]


def test_a_resumed_run_keeps_its_head(tmp_path, flags):
    flags = (*flags, "--save_total_limit", 3)
    train(tmp_path / "whole", *flags)
    first = min((tmp_path / "whole").glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
    shutil.copytree(first, tmp_path / "resumed" / first.name)
    results = train(tmp_path / "resumed", *flags, "--resume_from_checkpoint", "latest")
    assert_same_tensors(weights_of(tmp_path / "resumed"), weights_of(tmp_path / "whole"))
    assert results["head_start"] == {"rows": 192, "reason": None}


def test_compare_gives_the_stock_run_no_head_start(tmp_path, flags, capsys):
    assert cli("compare", *flags, "--seeds", 1, 2, 3, "--output_dir", tmp_path) == 0
    assert capsys.readouterr().out.count("linear probe") == 3
