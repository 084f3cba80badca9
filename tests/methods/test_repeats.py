"""The end of the first pass, read from the inputs, and pretrained models, read from their weights."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hf_dropaut.methods.dropout.repeats import RepeatWatcher, checksums
from hf_dropaut.sites.pretrained import is_pretrained
from tiny import tiny_model
from zoo import build


@given(st.lists(st.integers(1, 50_000), min_size=1, max_size=30), st.integers(1, 9), st.integers(1, 9))
def test_the_amount_of_padding_does_not_change_a_checksum(words, first, second):
    assert checksums(torch.tensor([words + [0] * first])) == checksums(torch.tensor([words + [0] * second]))


def test_rows_of_yes_and_no_have_checksums_of_their_own():
    rows = (torch.rand(2000, 40) < 0.3).float().unique(dim=0)
    assert len(checksums(rows).unique()) > 0.9 * len(rows)


def found_pass(batches):
    watcher = RepeatWatcher(model := nn.Sequential(nn.Linear(4, 2)))
    for step, batch in enumerate(batches, 1):
        model(batch), model(batch)  # a second pass within a step is no repeat
        watcher.end_step(step)
        if steps := watcher.steps_per_pass(1):
            return steps
    return None


@pytest.mark.parametrize("copies", [0, 200])
def test_the_length_of_a_shuffled_pass_is_found(copies):
    rows = torch.randn(3200, 4)
    rows[:copies] = rows[copies : 2 * copies]
    batches = [batch for _ in range(3) for batch in rows[torch.randperm(3200)].split(32)]
    assert found_pass(batches) == pytest.approx(100, rel=0.15)


def test_fresh_rows_have_no_second_pass():
    assert found_pass(torch.randn(200, 32, 4)) is None


NEW = {
    "bert": lambda: tiny_model("bert"),
    "vit": lambda: tiny_model("vit"),
    "llama": lambda: tiny_model("llama"),
    "gpt2": lambda: tiny_model("gpt2"),
    "resnet": lambda: timm.create_model("resnet10t"),
    "mlp": lambda: nn.Sequential(nn.Linear(784, 16), nn.ReLU(), nn.Linear(16, 300)),
}


@pytest.mark.parametrize("name", NEW)
def test_a_new_model_is_not_pretrained_whatever_its_name(name):
    model = NEW[name]()
    model.name_or_path = "someone/famous"
    assert not is_pretrained(model)


def test_trained_weights_are_pretrained_without_a_name_or_a_norm():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)), torch.randn(256, 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.9)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
        optimizer.step()
    assert is_pretrained(nn.Sequential(model, nn.LayerNorm(4), nn.Linear(4, 2)))


def test_a_name_decides_when_no_weight_can_be_read():
    model = build("bert").to("meta")
    assert not is_pretrained(model)
    model.name_or_path = "someone/famous"
    assert is_pretrained(model)
