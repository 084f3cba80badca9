"""A method that is added to the list is driven by all three loops, with no other change."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import hf_dropaut as hd
from helpers import TEXT_FLAGS, train
from hf_dropaut import methods
from tiny_trainer import steered, trainer_of

WHOLE_RUN = "It began 2 times, saw steps that sum to 36, and finished."


@dataclass(frozen=True)
class Tally:
    begun: int
    total: int
    is_finished: bool
    reason: str | None = None

    def __str__(self):
        return f"It began {self.begun} times, saw steps that sum to {self.total}{', and finished' * self.is_finished}."


class Toy(methods.Method):
    name = "toy"

    def begin(self, run):
        self.begun, self.total, self.is_finished = 1, torch.tensor(0), False

    def step(self, step, loss):
        self.total += step

    def finish(self):
        self.is_finished = True

    def state_dict(self):
        return {"toy_begun": self.begun, "toy_total": self.total}

    def load_state_dict(self, state):
        self.begun += state["toy_begun"]
        self.total = state["toy_total"]

    def result(self):
        return Tally(self.begun, int(self.total), self.is_finished)


@pytest.fixture(autouse=True)
def listed():
    methods.METHODS.append(Toy)
    yield
    methods.METHODS.remove(Toy)


def test_under_a_trainer(tmp_path):
    options = {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    steered(trainer_of(tmp_path, **options))
    steering = hd.steer(resumed := trainer_of(tmp_path, **options))
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert WHOLE_RUN in steering.summary()


def test_in_a_users_loop():
    def half(state=None):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 2))
        with hd.steer(model, held_out=[(torch.ones(2, 4), torch.arange(2))], total_steps=8) as steering:
            if state:
                steering.load_state_dict(json.loads(json.dumps(state)))
            for _ in range(4):
                steering.step(1.0)
        return steering

    assert WHOLE_RUN in half(half().state_dict()).summary()


def test_on_the_command_line(tmp_path, reviews, capsys):
    flags = (*TEXT_FLAGS, "--train_file", reviews, "--max_steps", 8, "--save_steps", 4, "--no_scale_vectors")
    train(tmp_path / "first", *flags)
    shutil.copytree(tmp_path / "first/checkpoint-4", tmp_path / "second/checkpoint-4")
    results = train(tmp_path / "second", *flags, "--resume_from_checkpoint", "latest")
    assert results["toy"] == {"begun": 2, "total": 36, "is_finished": True, "reason": None}
    assert WHOLE_RUN in capsys.readouterr().out
    assert WHOLE_RUN in (tmp_path / "second/README.md").read_text()


def test_a_method_keeps_out_those_that_it_excludes(tmp_path, monkeypatch):
    monkeypatch.setitem(methods.EXCLUDES, methods.Temperature, (Toy,))
    assert "toy" not in steered(trainer_of(tmp_path, max_steps=1)).results
    assert "toy" in steered(trainer_of(tmp_path, max_steps=1), calibrate=False).results
