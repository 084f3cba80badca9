"""The small recipes, cut short, on the real data sets in the folder that HF_DROPAUT_DATA names."""

import os
from pathlib import Path

import datasets
import pytest
from transformers import pipeline

from helpers import train

DATA = os.environ.get("HF_DROPAUT_DATA")
pytestmark = pytest.mark.skipif(not DATA, reason="set HF_DROPAUT_DATA to a folder with imdb, cifar10 and cifar100")
SHORT = ("--max_eval_samples", 300, "--mc_samples", 0)


def test_imdb(tmp_path):
    flags = (
        "--max_train_samples",
        3000,
        "--max_length",
        96,
        "--num_train_epochs",
        3,
        "--per_device_train_batch_size",
        16,
    )
    results = train(tmp_path, "--recipe", "imdb-bert-small", "--dataset_name", Path(DATA, "imdb"), *flags, *SHORT)
    assert results["test_accuracy"] > 0.65

    reviews = datasets.load_dataset(str(Path(DATA, "imdb")), split="test")[::125]
    predicted = pipeline("text-classification", model=str(tmp_path))(reviews["text"], truncation=True)
    agree = [row["label"] == ("neg", "pos")[label] for row, label in zip(predicted, reviews["label"], strict=True)]
    assert sum(agree) / len(agree) > 0.62


@pytest.mark.parametrize(("name", "floor"), [("cifar10", 0.2), ("cifar100", 0.025)])
def test_cifar(tmp_path, name, floor):
    flags = ("--max_train_samples", 3000, "--num_train_epochs", 1, "--per_device_train_batch_size", 32)
    results = train(tmp_path, "--recipe", f"{name}-vit-small", "--dataset_name", Path(DATA, name), *flags, *SHORT)
    assert results["test_accuracy"] > floor
