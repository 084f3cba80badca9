import json
import os
import shutil
import signal

import pytest
import torch

from helpers import (
    IMAGE_FLAGS,
    ROOT,
    TEXT_FLAGS,
    assert_same_tensors,
    cli,
    error_of,
    python,
    review_rows,
    train,
    weights_of,
    write_reviews,
)
from hf_dropaut.cli.training.loop import TrainingLoop

# 10 steps an epoch. Checkpoints fall between steering updates, and augmentation draws random numbers.
FLAGS = (
    *IMAGE_FLAGS,
    "--max_train_samples",
    300,
    "--per_device_train_batch_size",
    16,
    "--gradient_accumulation_steps",
    2,
)
FLAGS += ("--augmentation", "shift", "--save_steps", 4, "--num_train_epochs", 3)
RESUME = ("--resume_from_checkpoint", "latest")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, *FLAGS, *RESUME)  # with nothing to resume, it starts
    return folder


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def on_step(monkeypatch, step, action):
    original = TrainingLoop._step

    def faulty(self, batches):
        if self.progress.step + 1 == step:
            action(batches)
        original(self, batches)

    monkeypatch.setattr(TrainingLoop, "_step", faulty)


@pytest.mark.parametrize("fault", ["step 15 SIGKILL", "save 16 SIGKILL"])
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, unbroken, fault, capsys):
    done = python(
        ROOT / "tests/workers/faulty_train.py", *FLAGS, "--output_dir", tmp_path, env={"FAULT": fault}, check=False
    )
    assert done.returncode == -signal.SIGKILL
    assert checkpoints(tmp_path) == ["checkpoint-10", "checkpoint-12"]
    assert (tmp_path / ".partial").exists() == fault.startswith("save")
    assert "unfinished run" in error_of(capsys, "train", *FLAGS, "--output_dir", tmp_path)
    assert "--seed = 42, but this run has 1" in error_of(
        capsys, "train", *FLAGS, *RESUME, "--output_dir", tmp_path, "--seed", 1
    )
    train(tmp_path, *FLAGS, *RESUME)
    assert_same_tensors(weights_of(tmp_path), weights_of(unbroken))
    assert json.loads((tmp_path / "history.json").read_text()) == json.loads((unbroken / "history.json").read_text())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(tmp_path, monkeypatch, reviews, text_run, number):
    flags = (*TEXT_FLAGS, "--train_file", reviews, "--num_train_epochs", 4, "--clean_text")
    handler = signal.getsignal(number)
    on_step(monkeypatch, 23, lambda _: os.kill(os.getpid(), number))
    assert cli("train", *flags, "--output_dir", tmp_path) == 128 + number
    assert signal.getsignal(number) == handler
    train(tmp_path, *flags, "--resume_from_checkpoint", tmp_path / "checkpoint-23")
    assert_same_tensors(weights_of(tmp_path), weights_of(text_run))


def test_a_non_finite_loss_names_the_step_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch, capsys):
    on_step(monkeypatch, 13, lambda batches: batches[0]["pixel_values"].fill_(torch.nan))
    message = error_of(capsys, "train", *FLAGS, "--output_dir", tmp_path)
    assert "at step 13" in message
    assert "checkpoint-12" in message
    assert checkpoints(tmp_path)[-1] == "checkpoint-12"
    assert all(tensor.isfinite().all() for tensor in weights_of(tmp_path / "checkpoint-12").values())


def test_a_finished_run_is_not_overwritten_unasked(tmp_path, unbroken, capsys):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    for extra in ((), RESUME):
        assert "--overwrite_output_dir" in error_of(capsys, "train", *FLAGS, "--output_dir", folder, *extra)
    error_of(capsys, "train", *FLAGS, "--output_dir", folder, "--overwrite_output_dir", "--label_column", "y")
    assert (folder / "results.json").read_text() == (unbroken / "results.json").read_text()
    train(folder, *FLAGS, "--overwrite_output_dir", "--max_steps", 2)
    assert checkpoints(folder) == ["checkpoint-2"]
    assert (folder / "notes.txt").read_text() == "mine"


def test_resuming_refuses_other_texts_of_the_same_lengths_but_not_a_moved_file(tmp_path, text_run, capsys):
    flags = (*TEXT_FLAGS, "--num_train_epochs", 4, "--clean_text", "--resume_from_checkpoint", text_run)
    changed = write_reviews(tmp_path / "a.csv", [(text.replace("film", "plot"), y) for text, y in review_rows()])
    message = error_of(capsys, "train", *flags, "--train_file", changed, "--output_dir", tmp_path / "a")
    assert "data have changed" in message
    train(tmp_path / "b", *flags, "--train_file", write_reviews(tmp_path / "b.csv"))


class Payload:
    def __reduce__(self):
        return os.mkdir, (os.environ["PAYLOAD_MARKER"],)


@pytest.mark.parametrize("name", ["optimizer.bin", "random_states_0.pkl"])
def test_a_checkpoint_cannot_run_code(tmp_path, unbroken, monkeypatch, capsys, name):
    monkeypatch.setenv("PAYLOAD_MARKER", str(tmp_path / "ran"))
    checkpoint = shutil.copytree(unbroken / "checkpoint-28", tmp_path / "checkpoint-28")
    torch.save(Payload(), checkpoint / name)
    assert "damaged" in error_of(capsys, "train", *FLAGS, *RESUME, "--output_dir", tmp_path)
    assert not (tmp_path / "ran").exists()
