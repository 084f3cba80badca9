"""Held-out rows are not training rows, and a run says which they are."""

import pytest
import torch
from datasets import Dataset
from torch import nn
from torch.utils.data import DataLoader, Subset

import hf_dropaut as hd
from hf_dropaut.trainers import overlap
from tiny_trainer import rows, steered, topical_rows, topical_trainer, trainer_of


class Lazy(Subset):
    def __init__(self, data):
        super().__init__(data, range(len(data)))


def stream(data):
    return Dataset.from_list(data).to_iterable_dataset()


@pytest.mark.parametrize("form", [list, Dataset.from_list, Lazy, stream])
@pytest.mark.parametrize("argument", ["eval_dataset", "held_out"])
def test_a_sample_of_the_training_set_is_refused(tmp_path, monkeypatch, form, argument):
    monkeypatch.setattr(overlap, "MOST_LOADED", 100)  # so that only a part of a lazy set is read
    data = rows(100 if form is stream else 400)
    sample = form(data[::-5])
    trainer = trainer_of(tmp_path, parts={"train_dataset": form(data)})
    if argument == "eval_dataset":
        trainer.eval_dataset = sample
    with pytest.raises(hd.DropAutError, match=f"Most rows of {argument}"):
        hd.steer(trainer, held_out=sample if argument == "held_out" else None)


def test_rows_are_found_in_another_form_but_not_with_another_label(tmp_path):
    table = Dataset.from_list(rows(40)).rename_column("labels", "label")
    with pytest.raises(hd.DropAutError, match="Most rows"):
        hd.steer(trainer_of(tmp_path, parts={"train_dataset": table, "eval_dataset": rows(8)}))
    relabelled = [row | {"labels": row["labels"] + 1} for row in rows(8)]
    hd.steer(trainer_of(tmp_path, parts={"train_dataset": table, "eval_dataset": relabelled}))


def test_a_few_shared_rows_and_a_watched_training_sample_are_left_out(tmp_path):
    sets = {"watched": rows(8), "validation": rows(45, 1) + rows(3)}
    summary = steered(trainer_of(tmp_path, parts={"eval_dataset": sets}, max_steps=1)).summary()
    assert "45 held-out examples from eval_dataset, without 3 that are also training rows" in summary


def test_a_loop_is_refused_its_training_rows_unless_samplers_part_them():
    data = [(torch.randn(4), index % 2) for index in range(40)]
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 2))
    with pytest.raises(hd.DropAutError, match="Most rows of held_out"):
        hd.steer(model, train=DataLoader(data, 4), held_out=DataLoader(data[:8], 4), total_steps=4)
    train, held_out = (DataLoader(data, 4, sampler=part) for part in (range(32), range(32, 40)))
    hd.steer(model, train=train, held_out=held_out, total_steps=4).abandon()


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({}, "from eval_dataset. Scores on them are validation figures, not a test"),
        ({"eval_dataset": None}, "give 50 or more rows as eval_dataset"),
        ({"eval_dataset": topical_rows(20, 1)}, "which takes 50. For one, hold out more"),
        ({"eval_dataset": None, "train_dataset": topical_rows(20_000)}, "set aside and not trained on"),
    ],
    ids=["eval_dataset", "none", "too few", "set aside"],
)
@pytest.mark.filterwarnings("ignore:The held-out set is smaller")
def test_a_pretrained_run_says_at_its_start_what_it_holds_out(tmp_path, capsys, parts, words):
    steering = steered(topical_trainer(tmp_path, parts=parts, max_steps=1))
    assert words in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("hf_dropaut"))
    assert words in steering.summary()
