"""What `train` does for a pretrained model: a head start, and two passes on request."""

import random
import shutil

import pytest
import transformers as tf

from helpers import assert_same_tensors, cli, error_of, train, weights_of, write_reviews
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


def test_high_effort_changes_the_weights_and_resumes_exactly(tmp_path, flags):
    flags = (*flags, "--gradient_accumulation_steps", 2, "--save_total_limit", 3)
    train(tmp_path / "default", *flags)
    train(tmp_path / "high", *flags, "--effort", "high")
    default, high = weights_of(tmp_path / "default"), weights_of(tmp_path / "high")
    assert not high["bert.pooler.dense.weight"].equal(default["bert.pooler.dense.weight"])

    first = min((tmp_path / "high").glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
    shutil.copytree(first, tmp_path / "resumed" / first.name)
    results = train(tmp_path / "resumed", *flags, "--effort", "high", "--resume_from_checkpoint", "latest")
    assert_same_tensors(weights_of(tmp_path / "resumed"), high)
    assert "linear probe" in results["run"]["head_start"]


def test_compare_gives_the_stock_run_no_head_start(tmp_path, flags, capsys):
    assert cli("compare", *flags, "--effort", "high", "--seeds", 1, 2, 3, "--output_dir", tmp_path) == 0
    assert capsys.readouterr().out.count("linear probe") == 3


@pytest.mark.parametrize(
    ("wrong", "words"), [(("max",), "default or high"), (("high", "--variant", "fixed"), "no effect")]
)
def test_an_effort_that_cannot_be_made_is_refused(tmp_path, flags, capsys, wrong, words):
    assert words in error_of(capsys, "train", *flags, "--effort", *wrong, "--output_dir", tmp_path)
