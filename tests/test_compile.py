"""A compiled model is one graph, whatever the strength and the length of a batch."""

import pytest
import torch
import transformers as tf
from accelerate import Accelerator
from torch._dynamo.utils import counters

import hf_dropaut as hd
from helpers import TEXT_FLAGS, train
from tiny_trainer import trainer_of
from zoo import build

PAPER = hd.DropAutConfig.paper


@pytest.fixture(autouse=True)
def fresh_counts():
    torch.compiler.reset()
    counters.clear()


def graphs():
    assert not counters["graph_break"]
    return counters["stats"]["unique_graphs"]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": torch.tensor([r["labels"] for r in rows])}


def examples(name, count):
    if name == "vit":
        return [{"pixel_values": torch.randn(3, 32, 32), "labels": row % 3} for row in range(count)]
    return [{"input_ids": torch.randint(3, 50, (9 + row,)).tolist(), "labels": row % 3} for row in range(count)]


class RaiseStrength(tf.TrainerCallback):
    def __init__(self, steering):
        self.steering = steering

    def on_step_end(self, args, state, control, **_):
        self.steering.strength = state.global_step / state.max_steps


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", hd.DropAutConfig("level")),
        ("bert", hd.DropAutConfig("dropaut")),
        ("vit", hd.DropAutConfig("units")),
        ("bert", hd.DropAutConfig("bottleneck")),
        ("bert", PAPER("dropaut")),
        ("vit", PAPER("bottleneck", scaling="train")),
    ],
    ids=lambda value: getattr(value, "variant", value),
)
def test_trainer_compiles_once(tmp_path, name, settings):
    stock = build(name, num_hidden_layers=1, problem_type="single_label_classification")  # or it is set in a pass
    parts = {"train_dataset": examples(name, 16), "eval_dataset": examples(name, 8)}
    parts["data_collator"] = padded if name == "bert" else None
    options = {"max_steps": 8, "per_device_train_batch_size": 4, "torch_compile_backend": "eager"}
    trainer = trainer_of(tmp_path, hd.patch_model(stock, settings), parts=parts, torch_compile=True, **options)
    steering = hd.steer(trainer)
    if settings.is_steered:
        trainer.add_callback(RaiseStrength(steering))
    trainer.train()
    assert (graphs(), steering.strength) == (1, settings.is_steered)


def test_the_command_compiles_once(tmp_path, reviews, monkeypatch):
    backends, prepare = [], Accelerator.prepare

    def prepare_without_inductor(accelerator, *parts):
        plugin = accelerator.state.dynamo_plugin
        backends.append(plugin.backend.value)
        plugin.backend = type(plugin.backend).EAGER
        return prepare(accelerator, *parts)

    monkeypatch.setattr(Accelerator, "prepare", prepare_without_inductor)
    flags = ("--variant", "bottleneck", "--torch_compile", "--no_scale_vectors", "--mc_samples", 0)
    results = train(tmp_path, *TEXT_FLAGS, "--train_file", reviews, *flags)
    assert (backends, graphs()) == (["INDUCTOR"], 1)
    assert results["test_accuracy"] > 0.9
