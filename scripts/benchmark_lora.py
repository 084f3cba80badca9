"""A LoRA fine-tune of distilgpt2 in a stock `Trainer`: `steer` against a grid over `lora_dropout`, and against NEFTune.

Each finished run is added to benchmarks/lora/runs.csv, so the script resumes. A search chooses on validation data.
"""

import argparse
import csv
import io
import math
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import datasets
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

import hf_dropaut as hd
from timing import print_row

MODEL, TABLE = "distilbert/distilgpt2", Path(__file__).parent.parent / "benchmarks" / "lora" / "runs.csv"
TOKENS, ROWS, EPOCHS = 20, {"train": 200, "validation": 60, "test": 300}, 6
METHODS = {
    "lora_dropout": ("lora_dropout-0", "lora_dropout-0.1", "lora_dropout-0.3"),
    "neftune": ("neftune-5",),
    "steer": ("steer-0",),
}


def load(name: str, seed: int) -> dict[str, list[dict[str, Any]]]:
    tokenizer, data = tf.AutoTokenizer.from_pretrained(MODEL), datasets.load_dataset(name).shuffle(seed)
    train, test = (
        [
            {"input_ids": ids, "labels": ids}
            for ids in tokenizer(list(data[split][:600]["text"]), truncation=True, max_length=TOKENS)["input_ids"]
            if len(ids) == TOKENS
        ]
        for split in ("train", "test")
    )
    return {"train": train[: ROWS["train"]], "validation": train[-ROWS["validation"] :], "test": test[: ROWS["test"]]}


class KeepBest(tf.TrainerCallback):
    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_evaluate(self, *args: Any, metrics: dict[str, float], model: Any, **kwargs: Any) -> None:
        self.losses.append(metrics["eval_loss"])
        if self.losses[-1] == min(self.losses):
            self.weights = {name: tensor.clone() for name, tensor in get_peft_model_state_dict(model).items()}


def run(method: str, seed: int, data: dict[str, list[Any]], bf16: bool) -> dict[str, Any]:
    (name, _, value), best = method.rpartition("-"), KeepBest()
    tf.set_seed(seed)
    adapters = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "fan_in_fan_out": True}
    config = LoraConfig(task_type="CAUSAL_LM", lora_dropout=float(value) * (name == "lora_dropout"), **adapters)
    model = get_peft_model(tf.AutoModelForCausalLM.from_pretrained(MODEL), config)
    options: dict[str, Any] = {
        "num_train_epochs": EPOCHS,
        "learning_rate": 1e-3,
        "warmup_steps": 0.1,
        "seed": seed,
        "bf16": bf16,
    }
    options |= {"per_device_train_batch_size": 20, "per_device_eval_batch_size": 20, "eval_strategy": "epoch"}
    options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": not torch.cuda.is_available()}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        arguments = tf.TrainingArguments(
            folder, neftune_noise_alpha=float(value) if name == "neftune" else None, **options
        )
        trainer = tf.Trainer(model, arguments, None, data["train"], data["validation"], callbacks=[best])
        if name == "steer":
            hd.steer(trainer)
        trainer.train()
        trainer.remove_callback(best)
        last = trainer.evaluate(data["test"])["eval_loss"]
        set_peft_model_state_dict(model, best.weights)
        losses = {"best_validation": min(best.losses), "best_test": trainer.evaluate(data["test"])["eval_loss"]}
    losses |= {"last_validation": best.losses[-1], "last_test": last}
    return {"method": method, "seed": seed} | {key: round(math.exp(loss), 3) for key, loss in losses.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset_name", default="stanfordnlp/imdb")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    TABLE.parent.mkdir(parents=True, exist_ok=True)
    rows: list[Any] = list(csv.DictReader(TABLE.read_text().splitlines())) if TABLE.exists() else []
    runs = {(row["method"], int(row["seed"])): row for row in rows}
    for seed in args.seeds:
        for method in (method for members in METHODS.values() for method in members if (method, seed) not in runs):
            runs[method, seed] = row = run(method, seed, load(args.dataset_name, seed), args.bf16)
            with TABLE.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([list(row), row.values()][bool(file.tell()) :])
    print_row("Method", "Best epoch", "Last epoch")
    for name, members in METHODS.items():
        cells = []
        for epoch in ("best", "last"):
            chosen = (
                min((runs[member, seed] for member in members), key=lambda row: float(row[f"{epoch}_validation"]))
                for seed in args.seeds
            )
            scores = [float(row[f"{epoch}_test"]) for row in chosen]
            cells.append(f"{fmean(scores):.2f} ({stdev(scores) if len(scores) > 1 else 0:.2f})")
        print_row(name, *cells)


if __name__ == "__main__":
    main()
