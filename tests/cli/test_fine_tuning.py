"""What `train` does for a pretrained model: a head start."""

import random
import shutil

import pytest
import transformers as tf

from helpers import assert_same_tensors, cli, train, weights_of, write_reviews
from tiny_trainer import pretrained_classifier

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


def test_a_resumed_run_keeps_its_head(tmp_path, flags):
    flags = (*flags, "--save_total_limit", 3)
    train(tmp_path / "whole", *flags)
    first = min((tmp_path / "whole").glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
    shutil.copytree(first, tmp_path / "resumed" / first.name)
    results = train(tmp_path / "resumed", *flags, "--resume_from_checkpoint", "latest")
    assert_same_tensors(weights_of(tmp_path / "resumed"), weights_of(tmp_path / "whole"))
    assert "linear probe" in results["run"]["head_start"]


def test_compare_gives_the_stock_run_no_head_start(tmp_path, flags, capsys):
    assert cli("compare", *flags, "--seeds", 1, 2, 3, "--output_dir", tmp_path) == 0
    assert capsys.readouterr().out.count("linear probe") == 3
