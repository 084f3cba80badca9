"""The accuracy of models that skip tokens, against stock runs and rivals. `times.py` gives their times.

Each finished run is added to a CSV file, and each trained model is kept in `--weights`, so the same command resumes.
A run is named TASK:METHOD:SEED. The methods are:

    stock            all tokens
    skip             patch_model(skip_tokens=True) under steer
    ends-stock       steer(skip_tokens=True) on a stock model
    fit              fit_skipping on the stock run; "skip=0.3" and "fit=0.3" ask for a share
    random=0.5       "skip=0.5" with a random choice of tokens; "fit-random=0.5" is the same for "fit=0.5"
    attended=0.5     "skip=0.5" with the most attended tokens; "fit-attended=0.5" likewise
    steps=400        a shorter stock run
    size=128         a stock run on shorter texts or smaller images
    blocks=3         a stock run of the model's first blocks
    patch-drop=0.3   a stock run with timm's patch dropout
"""

import argparse
import csv
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from timm.layers import PatchDropout
from torch import nn

import hf_dropaut as hd
from benchmarks.skipping.rivals import choose_at_random, choose_the_most_attended, use_the_best_way
from benchmarks.skipping.tasks import TASKS, Data, Task, new_model, precision_of, predict, train, train_skipping

FOLDER = Path(__file__).parent
KEY = ("task", "method", "seed")
COLUMNS = (*KEY, "rows", "accuracy", "on_all_tokens", "skipped", "skipped_in_training", "agreement", "way")
CHOOSERS = {"random": choose_at_random, "attended": choose_the_most_attended}
Figures = dict[str, Any]


def stock_run(task: Task, data: Data, seed: int, weights: Path, patch_drop: float = 0.0) -> nn.Module:
    model = new_model(task, seed)
    if weights.exists():
        load_model(model, weights)
    elif task.steps:
        if patch_drop:
            model.set_submodule("timm_model.patch_drop", PatchDropout(patch_drop))  # as patch_drop_rate does
        train(model, task, data.training_batches(seed), lambda loss: None)
        save_model(model, str(weights))
    return model


def skipping_run(model: nn.Module, data: Data, seed: int, share: bool | float, *, keeps: bool) -> Figures:
    held_out = list(data.batches(data.validation))
    result = train_skipping(model, data.task, data.training_batches(seed), held_out, share, keeps_networks=keeps)
    return {"skipped": result.skipped, "skipped_in_training": result.skipped_in_training, "way": result.way}


def fitted_run(model: nn.Module, data: Data, share: bool | float, *, is_rival: bool) -> Figures:
    batches = list(data.batches(data.validation, 20))
    with precision_of(data.task):
        fit = hd.fit_skipping(model, batches, share)
        if is_rival:
            way, agreement = use_the_best_way(model, batches)
            fit = replace(fit, agreement=agreement, way=way)
    return {"skipped": fit.skipped, "agreement": fit.agreement, "way": fit.way}


def accuracy(model: nn.Module, data: Data, rows: list[Any]) -> float:
    by_length = sorted(rows, key=lambda row: len(row.get("text", "")))  # which saves padding
    logits, labels = predict(model, data.task, data.batches(by_length, 50))
    return 100 * float((logits.argmax(1) == labels).double().mean())


def measure(name: str, method: str, seed: int, args: argparse.Namespace) -> Figures:
    kind, _, value = method.partition("=")
    changes: dict[str, Any] = {kind: int(value)} if kind in ("steps", "size", "blocks") else {}
    task = replace(TASKS[name], bf16=args.bf16, **changes)
    data = Data(task, args.data, tuning=args.tune)
    share = float(value) if value else True
    figures: Figures = {}
    is_trained_skipping, is_fitted = kind in ("skip", "ends-stock", *CHOOSERS), kind.startswith("fit")
    if is_trained_skipping:
        model = new_model(task, seed)
    else:
        weights = args.weights / f"{name}-{'stock' if is_fitted else method}-{seed}.safetensors"
        model = stock_run(task, data, seed, weights, float(value) if kind == "patch-drop" else 0.0)
    if choose := CHOOSERS.get(kind.removeprefix("fit-")):
        choose(model, share)
    if is_trained_skipping:
        figures = skipping_run(model, data, seed, share, keeps=kind != "ends-stock")
    elif is_fitted:
        figures = fitted_run(model, data, share, is_rival=choose is not None)
    figures |= {"rows": len(data.test), "accuracy": accuracy(model, data, data.test)}
    if kind == "skip" and figures["skipped"]:
        with hd.all_tokens(model):
            figures["on_all_tokens"] = accuracy(model, data, data.test)
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", help=f"TASK:METHOD:SEED, with a task of {', '.join(TASKS)}")
    parser.add_argument("--data", type=Path, required=True, help="a folder with a subfolder for each data set")
    parser.add_argument("--weights", type=Path, required=True, help="a folder for the stock runs' weights")
    parser.add_argument("--bf16", action="store_true", help="for a device that has those instructions")
    parser.add_argument("--tune", action="store_true", help="score rows that are held out of the training set")
    parser.add_argument("--output_dir", type=Path, default=FOLDER)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    table = args.output_dir / ("tuning.csv" if args.tune else "runs.csv" if args.bf16 else "runs-fp32.csv")
    for folder in (args.output_dir, args.weights):
        folder.mkdir(parents=True, exist_ok=True)
    for run in args.runs:
        name, method, seed = key = run.split(":")
        if table.exists() and key in [row[: len(KEY)] for row in csv.reader(table.read_text().splitlines())]:
            continue
        start = time.monotonic()
        row = dict(zip(KEY, key, strict=True)) | measure(name, method, int(seed), args)
        print(row, f"{time.monotonic() - start:.0f} s", flush=True)
        with table.open("a", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            if not file.tell():
                writer.writeheader()
            writer.writerow(row)


if __name__ == "__main__":
    main()
