"""The learning rate and the length that a run gets without flags."""

import pytest
import yaml
from transformers import BertConfig, ResNetConfig

from helpers import train
from hf_dropaut.cli.training.defaults import with_defaults
from hf_dropaut.cli.training.settings import TrainSettings

PRETRAINED = {"model_name_or_path": "a/model"}


@pytest.mark.parametrize(
    ("flags", "config", "rows", "expected"),
    [
        (PRETRAINED, BertConfig(), 25_000, (5e-5, 3)),
        (PRETRAINED, BertConfig(hidden_size=384), 9000, (2e-4, 5)),
        (PRETRAINED, ResNetConfig(), 200, (2e-4, 20)),
        (PRETRAINED | {"lora": True}, BertConfig(hidden_size=3072), 10**6, (1e-4, 3)),
        (PRETRAINED | {"learning_rate": 0.1, "num_train_epochs": 0.5}, BertConfig(), 200, (0.1, 0.5)),
        ({"model_type": "bert"}, BertConfig(hidden_size=96), 9000, (1e-3, 11)),
    ],
)
def test_defaults_follow_the_model_and_the_data(flags, config, rows, expected):
    settings = with_defaults(TrainSettings(**flags), config, rows)
    assert (settings.learning_rate, settings.num_train_epochs) == expected


def test_a_run_without_flags_learns_and_records_what_it_chose(tmp_path):
    model = ("--model_type", "paper_mlp", "--config_overrides", '{"image_size": 8, "hidden_size": 64}')
    results = train(tmp_path, *model, "--dataset_name", "sklearn:digits", "--max_train_samples", 500)
    recipe = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    assert (recipe["learning_rate"], recipe["num_train_epochs"]) == (1e-3, 30)
    assert results["test_accuracy"] > 0.85


def test_a_resumed_run_keeps_the_defaults_that_it_began_with():
    settings = TrainSettings().continuing({"learning_rate": 5e-5, "num_train_epochs": 3.0})
    assert (settings.learning_rate, settings.num_train_epochs) == (5e-5, 3)
