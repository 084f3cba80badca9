"""The scale vector's gain on validation rows, by how many training rows it is fitted to.

Three small models are trained once, and their classifiers' inputs are kept in --cache. Each seed is another sample.

    python benchmarks/run_stages/sample_size.py --data FOLDER --cache FOLDER > benchmarks/run_stages/sample_size.csv
"""

import argparse
import sys
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

import hf_dropaut as hd
from hf_dropaut.cli import main as command
from hf_dropaut.cli.data.batching import load_batches, ordered_batches
from hf_dropaut.cli.training import run
from hf_dropaut.inference.objectives import Head

MODELS = {
    "imdb": "--recipe imdb-bert-small --max_length 96 --num_train_epochs 1 --max_eval_samples 4000 "
    "--validation_fraction 0.16",
    "banking77": "--model_name_or_path sentence-transformers/paraphrase-MiniLM-L3-v2 --max_length 24 "
    "--num_train_epochs 1 --learning_rate 2e-4 --validation_fraction 0.15",
    "cifar10": "--recipe cifar10-vit-small --num_train_epochs 0.6 --max_train_samples 30000",
}
SIZES = {"imdb": [4096, 6000], "banking77": [4096], "cifar10": [4096, 12250, 16384]}


class SavedError(BaseException):
    """Ends the command once the features are saved."""


def save_features(path: Path, model: Any, data: Any, settings: Any) -> None:
    head = Head(model.eval(), model.classifier)
    saved: dict[str, Any] = {"weight": head.weight, "bias": head.bias}
    for name in ("train", "validation"):
        examples = getattr(data, name)
        parts = [head.read(batch)[1:] for batch in load_batches(examples, ordered_batches(examples, 64))]
        saved[name] = [torch.cat(column) for column in zip(*parts, strict=True)]
    torch.save(saved, path)
    raise SavedError


def fit(saved: dict[str, Any], rows: int, seed: int) -> Any:
    model = nn.Sequential(nn.Dropout(), nn.Linear(*reversed(saved["weight"].shape)))
    model[1].load_state_dict({name: saved[name] for name in ("weight", "bias")})
    order = torch.randperm(len(saved["train"][1]), generator=torch.Generator().manual_seed(seed))[:rows]
    train = list(zip(*(column[order].split(32) for column in saved["train"]), strict=True))
    validation = list(zip(*(column.split(32) for column in saved["validation"]), strict=True))
    return hd.fit_scale_vectors(model, train, validation, max_rows=rows, before_calibration=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with imdb, banking77 and cifar10")
    parser.add_argument("--cache", type=Path, required=True)
    args = parser.parse_args()
    print("data,rows,seed,accuracy_before,accuracy_gain,calibrated_loss_before,calibrated_loss_change,is_clear_gain")
    for name, flags in MODELS.items():
        path = args.cache / f"{name}.pt"
        if not path.exists():
            places = ["--dataset_name", str(args.data / name), "--output_dir", str(args.cache / name)]
            saving = patch.object(run, "fit_once", partial(save_features, path))
            with saving, redirect_stdout(sys.stderr), suppress(SavedError):
                command(["train", *flags.split(), "--max_test_samples", "100", *places])
        saved = torch.load(path, weights_only=True)
        for rows in (*SIZES[name], len(saved["train"][1])):
            for seed in range(3):
                report = fit(saved, rows, seed)
                before, after = report.before, report.fitted
                figures = [before.accuracy, after.accuracy - before.accuracy]
                figures += [before.calibrated_loss, after.calibrated_loss - before.calibrated_loss]
                print(name, rows, seed, *(f"{value:.4f}" for value in figures), report.is_clear_gain, sep=",")


if __name__ == "__main__":
    main()
