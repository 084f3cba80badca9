"""Pretrained models in a stock `Trainer`, with and without `hd.steer(trainer)`.

Each finished run is added to a CSV file, so the same command resumes. With `--tune`, other learning rates and lengths
are scored on validation data only.
"""

import argparse
import csv
import io
import itertools
import multiprocessing
import os
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers as tf

import hf_dropaut as hd
import pretrained_rivals as rivals
from pretrained_rivals import NEFTUNE, STEERED, STOCK
from pretrained_scores import best_temperature, calibration_error, log_loss, predict, score
from pretrained_tasks import ALL_ROWS, ANSWERS, IMAGES, PYTHIA, TASKS, VALUES, Task, prepare

FOLDER = Path(__file__).parent.parent / "benchmarks" / "pretrained"
KEY = ("task", "method", "seed", "learning_rate", "epochs")
FIGURES = ("validation", "test", "log_loss", "calibration_error", "tempered_log_loss", "tempered_calibration_error")
COLUMNS = (*KEY, *FIGURES, "best_validation", "best_test", "changed", "cpu_seconds", "seconds")


@dataclass(frozen=True)
class Run:
    name: str
    task: Task
    method: str
    seed: int
    data: Path
    bf16: bool
    scores_test: bool

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(map(str, (self.name, self.method, self.seed, self.task.learning_rate, self.task.epochs)))


def train_and_score(run: Run) -> dict[str, object]:
    """The figures of the model at its last step, and the scores of a rival's best epoch."""
    task = run.task
    if not torch.cuda.is_available():
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    prepared = prepare(task, run.data, run.seed)
    rivals.set_dropout(prepared.model, run.method)
    best = rivals.BestEpoch(prepared, task.form)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        arguments = tf.TrainingArguments(
            folder,
            num_train_epochs=task.epochs,
            learning_rate=task.learning_rate,
            per_device_train_batch_size=task.batch_size,
            warmup_steps=0.1,
            weight_decay=0.01,
            train_sampling_strategy="random" if task.form == IMAGES else "group_by_length",
            neftune_noise_alpha=rivals.NEFTUNE_ALPHA if run.method == NEFTUNE else None,
            seed=run.seed,
            bf16=run.bf16 and task.model != PYTHIA,  # which is unstable in it
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = tf.Trainer(prepared.model, arguments, prepared.collator, prepared.train, prepared.validation)
        if run.method not in (STEERED, NEFTUNE) and run.scores_test:
            trainer.add_callback(best)
        cpu_start, start = time.process_time(), time.monotonic()
        steering = hd.steer(trainer) if run.method == STEERED else None
        trainer.train()
    figures = {
        "cpu_seconds": time.process_time() - cpu_start - best.cpu_seconds,
        "seconds": time.monotonic() - start - best.seconds,
    }
    if steering:
        figures["changed"] = sum(words in steering.summary() for words in ("from a linear probe of", "is the mean of"))
    validation = predict(prepared, prepared.validation, task.form)
    figures["validation"] = score(validation, task.form)
    if run.scores_test:
        test = predict(prepared, prepared.test, task.form)
        figures["test"] = score(test, task.form)
        if task.form not in (VALUES, ANSWERS):
            for prefix, temperature in (("", 1.0), ("tempered_", best_temperature(validation))):
                figures[f"{prefix}log_loss"] = log_loss(test, temperature)
                figures[f"{prefix}calibration_error"] = calibration_error(test, temperature)
    if best.scores:
        figures["best_validation"] = best.score
        figures["best_test"] = figures["test"]
        if best.scores[-1] != best.score:
            prepared.model.load_state_dict(best.weights)
            figures["best_test"] = score(predict(prepared, prepared.test, task.form), task.form)
    return dict(zip(KEY, run.key, strict=True)) | {name: round(value, 4) for name, value in figures.items()}


def read_table(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def add_row(path: Path, row: dict[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)


def planned_runs(args: argparse.Namespace) -> list[Run]:
    runs = []
    for seed, name in itertools.product(args.seeds, args.tasks):
        task = TASKS[name].at_base_size() if args.base else TASKS[name]
        task = replace(task, rows=min(task.rows, args.max_rows), test_rows=min(task.test_rows, args.max_test_rows))
        methods = [member for method in args.methods for member in rivals.members(method, task)]
        for rate, epochs in itertools.product(
            args.learning_rates or [task.learning_rate], args.epochs or [task.epochs]
        ):
            trial = replace(task, learning_rate=rate, epochs=epochs)
            runs += [Run(name, trial, method, seed, args.data, args.bf16, not args.tune) for method in methods]
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with a subfolder for each data set")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[31, 32, 33])
    parser.add_argument("--methods", nargs="+", choices=rivals.METHODS, default=[STOCK, STEERED])
    parser.add_argument("--base", action="store_true", help="BERT-base and its like on all the rows, for a GPU")
    parser.add_argument("--max_rows", type=int, default=ALL_ROWS, help="to train on, so that --base fits a CPU")
    parser.add_argument("--max_test_rows", type=int, default=ALL_ROWS)
    parser.add_argument("--bf16", action="store_true", help="faster on a GPU, or on a CPU with bf16 instructions")
    parser.add_argument("--tune", action="store_true", help="score validation data only")
    parser.add_argument("--learning_rates", nargs="+", type=float, help="in place of each task's own")
    parser.add_argument("--epochs", nargs="+", type=int, help="in place of each task's own")
    parser.add_argument("--workers", type=int, default=1 if torch.cuda.is_available() else os.cpu_count())
    parser.add_argument("--output_dir", type=Path, default=FOLDER)
    args = parser.parse_args()
    table = args.output_dir / f"{'tuning' if args.tune else 'runs'}{'-base' * args.base}.csv"
    done = {tuple(row[name] for name in KEY) for row in read_table(table)}
    pending = [run for run in planned_runs(args) if run.key not in done]
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        for row in pool.imap_unordered(train_and_score, pending):
            add_row(table, row)
            print(row, flush=True)


if __name__ == "__main__":
    main()
