"""Rows that are set aside are never trained on, and nor are their copies."""

import pytest
import torch
import transformers as tf
from datasets import Dataset
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import hf_dropaut as hd
from hf_dropaut.trainers import set_aside
from hf_dropaut.trainers.rows import key_of
from tiny_trainer import rows, steered, trainer_of


class Lazy(torch.utils.data.Dataset):
    name = "mine"

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in torch.randperm(len(self.data)))


def stream(data, shards=1):
    return Dataset.from_list(data).to_iterable_dataset(shards)


def with_copies(data):
    return [row | {"idx": 3 * index + copy, "labels": copy} for copy in range(3) for index, row in enumerate(data)]


def trained_and_held_out(trainer):
    seen = {True: set(), False: set()}
    words = trainer.model.get_input_embeddings()
    words.register_forward_pre_hook(lambda layer, args: seen[layer.training].update(map(tuple, args[0].tolist())))
    steered(trainer, every=2)
    return seen[True], seen[False]


FORMS = {
    "list": list,
    "table": Dataset.from_list,
    "lazy": Lazy,
    "reshuffled stream": lambda data: stream(data, 2).shuffle(seed=0, buffer_size=50),
    "repeated stream": lambda data: stream(data).repeat(2),
    "torch stream": Stream,
}


@pytest.mark.parametrize("form", FORMS)
def test_copies_with_other_labels_and_numbers_stay_out_of_training(tmp_path, monkeypatch, form):
    monkeypatch.setattr(set_aside, "_SAMPLE", 90)  # so that a lazy data set has copies that were not read
    data = FORMS[form](with_copies(rows(60)))
    trainer = trainer_of(tmp_path, parts={"train_dataset": data, "eval_dataset": None})
    trained, held_out = trained_and_held_out(trainer)
    assert len(held_out) >= 8
    assert len(trained) >= 35
    assert not trained & held_out
    assert trainer.train_dataset is data


def test_a_sorted_stream_is_held_out_with_every_class():
    split = set_aside.set_aside(stream(sorted(rows(600), key=lambda row: row["labels"])), 8, seed=0, share=0.05)
    assert set(split.held_out["labels"]) == {0, 1, 2}
    assert len(list(split.rest)) == 600 - len(split.held_out) == 570


def test_a_row_has_one_key_as_a_list_an_array_or_a_tensor():
    ids = torch.arange(5)
    assert len({key_of({"input_ids": form}) for form in (ids, ids.int().numpy(), ids.tolist())}) == 1
    assert key_of({"text": "a", "id": 1}) == key_of({"text": "a", "id": 2}) != key_of({"text": "b", "id": 1})


def test_a_users_sampler_and_attributes_still_fit(tmp_path):
    class Weighted(tf.Trainer):
        def _get_train_sampler(self, *_):
            assert self.train_dataset.name == "mine"
            return WeightedRandomSampler(torch.arange(1, 61), 60)

    trainer = trainer_of(tmp_path, cls=Weighted, parts={"train_dataset": Lazy(rows(60)), "eval_dataset": None})
    trained, held_out = trained_and_held_out(trainer)
    assert held_out
    assert not trained & held_out


def test_a_users_loader_must_read_the_rows_that_are_left(tmp_path):
    def trainer(source):
        class Own(tf.Trainer):
            def get_train_dataloader(self):
                return DataLoader(source(self), 8, collate_fn=self.data_collator)

        return trainer_of(tmp_path, cls=Own, parts={"train_dataset": data, "eval_dataset": None}, max_steps=10)

    data = rows(60)
    trained, held_out = trained_and_held_out(trainer(lambda own: own.train_dataset))
    assert held_out
    assert not trained & held_out
    with pytest.raises(hd.DropAutError, match="its own loader"):
        steered(refused := trainer(lambda own: data))
    assert refused.state.global_step == 0


def test_no_rows_go_where_they_could_not_steer(tmp_path):
    trainer = trainer_of(tmp_path, parts={"train_dataset": rows(64), "eval_dataset": None}, max_steps=8)
    seen = set()
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: seen.update(map(tuple, args[0].tolist()))
    )
    assert "No example is seen twice" in steered(trainer).summary()
    assert len(seen) == 64
