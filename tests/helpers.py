"""Small data, and ways to run the command line."""

import csv
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from hf_dropaut.cli import main
from hf_dropaut.cli.storage.folders import load_with_sites

ROOT = Path(__file__).parent.parent
TINY_BERT = {
    "vocab_size": 200,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TEXT_FLAGS = (
    *("--model_type", "bert", "--config_overrides", json.dumps(TINY_BERT), "--max_length", 24),
    *("--learning_rate", 5e-3, "--per_device_train_batch_size", 16, "--validation_fraction", 0.2),
    *("--num_train_epochs", 3),
)
IMAGE_FLAGS = ("--recipe", "digits-vit", "--max_eval_samples", 101, "--mc_samples", 2)


def review_rows(count=300):
    rng = random.Random(0)
    filler = ["the", "film", "plot", "was", "and", "acting", "very", "quite", "café"]
    words = {"negative": ["awful", "dull", "bad"], "positive": ["great", "moving", "good"]}
    labels = sorted(list(words) * (count // 2))
    return [
        (" ".join([*rng.choices(filler, k=rng.randint(1, 8)), rng.choice(words[label])]), label) for label in labels
    ]


def write_reviews(path, rows=None, header=("text", "label"), encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *(rows or review_rows())])
    return path


def cli(*args):
    AcceleratorState._reset_state(reset_partial_state=True)
    return main(list(map(str, args)))


def train(folder, *flags):
    assert cli("train", *flags, "--output_dir", folder) == 0
    return results_of(folder)


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def error_of(capsys, *args):
    """The one line that a failing command prints."""
    capsys.readouterr()
    assert cli(*args) != 0
    printed = capsys.readouterr().err
    assert "Traceback" not in printed
    assert printed.splitlines()[-1].startswith("error: ")
    return printed.splitlines()[-1]


def python(*args, check=True, env=None, cwd=None):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def two_processes(*args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ("-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", port)
    return python(*launch, *args, env={"CUDA_VISIBLE_DEVICES": ""})  # two processes cannot share one GPU


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def patched_weights_of(folder):
    """A run's tensors as they were before the export: with the sites', and with no scale vector folded in."""
    return load_with_sites(str(folder))[1].state_dict()


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name].cpu(), second[name].cpu())] == []
