"""One run of the pretrained benchmark, and the CSV file that keeps the finished ones."""

import csv
import io
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from torch import Tensor, nn

import hf_dropaut as hd
from benchmarks.pretrained.scores import best_temperature, calibration_error, log_loss, predict, score
from benchmarks.pretrained.tasks import ANSWERS, IMAGES, PYTHIA, TASKS, VALUES, Prepared, Task, prepare

Figures = dict[str, float]
FOLDER = Path(__file__).parent
SEEDS = (31, 32, 33)


@dataclass(frozen=True)
class Trial:
    """What sets one run apart from the others. With no `head_rate`, the head learns at the rate of the rest."""

    task: str
    steered: bool
    seed: int
    learning_rate: float
    epochs: float
    head_rate: float | None = None
    dropout: bool = True

    @classmethod
    def usual(cls, task: str, steered: bool = False) -> "Trial":
        """The run with the task's own settings, on the first seed."""
        return cls(task, steered, SEEDS[0], TASKS[task].learning_rate, TASKS[task].epochs)


SETTINGS = tuple(field.name for field in fields(Trial))
PROBABILITIES = ("log_loss", "calibration_error", "tempered_log_loss", "tempered_calibration_error")
FIGURES = ("validation", "test", *PROBABILITIES, "best_validation", "best_test", "cpu_seconds")


class MissingRunError(Exception):
    """The table lacks this run."""


class Table:
    """The finished runs in a CSV file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, trial: Trial) -> Figures:
        settings = {name: "" if value is None else str(value) for name, value in asdict(trial).items()}
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        for row in csv.DictReader(lines):
            if settings.items() <= row.items():
                return {name: float(row[name]) for name in FIGURES if row[name]}
        raise MissingRunError(trial)

    def add(self, trial: Trial, figures: Figures) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", newline="") as file:
            writer = csv.DictWriter(file, (*SETTINGS, *FIGURES), lineterminator="\n")
            if not file.tell():
                writer.writeheader()
            writer.writerow(asdict(trial) | figures)


class BestEpoch(tf.TrainerCallback):
    """Keep the weights of the epoch with the best validation score, and count the time that this takes."""

    def __init__(self, prepared: Prepared, form: str) -> None:
        self.prepared = prepared
        self.form = form
        self.scores: list[float] = []
        self.weights: dict[str, Tensor] = {}
        self.cpu_seconds = 0.0

    @property
    def score(self) -> float:
        return min(self.scores) if self.form == ANSWERS else max(self.scores)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        start = time.process_time()
        self.scores.append(score(predict(self.prepared, self.prepared.validation, self.form), self.form))
        if self.scores[-1] == self.score:
            self.weights = {name: tensor.clone() for name, tensor in self.prepared.model.state_dict().items()}
        self.cpu_seconds += time.process_time() - start


def train_and_score(trial: Trial, data: Path, bf16: bool) -> Figures:
    """Train, and score the model at its last step and at its best epoch."""
    task = TASKS[trial.task]
    prepared = prepare(task, data, trial.seed)
    best = BestEpoch(prepared, task.form)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        trainer = _build_trainer(trial, task, prepared, folder, bf16)
        trainer.add_callback(best)
        start = time.process_time()
        if trial.steered:
            hd.steer(trainer)
        trainer.train()
    figures = {"cpu_seconds": time.process_time() - start - best.cpu_seconds}

    validation = predict(prepared, prepared.validation, task.form)
    test = predict(prepared, prepared.test, task.form)
    figures["validation"] = score(validation, task.form)
    figures["test"] = score(test, task.form)
    if task.form not in (VALUES, ANSWERS):
        for prefix, temperature in (("", 1.0), ("tempered_", best_temperature(validation))):
            figures[f"{prefix}log_loss"] = log_loss(test, temperature)
            figures[f"{prefix}calibration_error"] = calibration_error(test, temperature)

    if best.scores[-1] != best.score:
        prepared.model.load_state_dict(best.weights)
        test = predict(prepared, prepared.test, task.form)
    figures["best_validation"] = best.score
    figures["best_test"] = score(test, task.form)
    return {name: round(value, 4) for name, value in figures.items()}


def _build_trainer(trial: Trial, task: Task, prepared: Prepared, folder: str, bf16: bool) -> tf.Trainer:
    arguments = tf.TrainingArguments(
        folder,
        num_train_epochs=trial.epochs,
        learning_rate=trial.learning_rate,
        per_device_train_batch_size=task.batch_size,
        warmup_steps=0.1,
        weight_decay=0.01,
        train_sampling_strategy="random" if task.form == IMAGES else "group_by_length",
        seed=trial.seed,
        bf16=bf16 and task.model != PYTHIA,  # which is unstable in it
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = tf.Trainer(prepared.model, arguments, prepared.collator, prepared.train, prepared.validation)
    if not trial.dropout:
        for module in prepared.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    if trial.head_rate is not None:
        trainer.optimizer = _optimizer_with_head_rate(trainer, trial.head_rate)
    return trainer


def _optimizer_with_head_rate(trainer: tf.Trainer, head_rate: float) -> torch.optim.Optimizer:
    """The trainer's own AdamW, with another learning rate for the last layer."""
    decayed = trainer.get_decay_parameter_names(trainer.model)
    groups = [
        {
            "params": [parameter],
            "lr": head_rate if name.startswith(("classifier.", "net.head.")) else trainer.args.learning_rate,
            "weight_decay": trainer.args.weight_decay if name in decayed else 0.0,
        }
        for name, parameter in trainer.model.named_parameters()
        if parameter.requires_grad
    ]
    return torch.optim.AdamW(groups, fused=True)
