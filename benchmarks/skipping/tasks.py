"""The tasks of the skipping benchmark: each one's data and model, a plain training loop, and its predictions."""

import io
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers as tf
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

import hf_dropaut as hd
from benchmarks.timing import DEVICE
from hf_dropaut.skipping.families import backbones_in, family_of

Batch = dict[str, Tensor]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
VALIDATION_ROWS, TEST_ROWS = 500, 4000


@dataclass(frozen=True)
class Task:
    """One fine-tune. `size` is the limit on tokens, or an image's side. With `blocks`, only the first so many stay."""

    data: str
    model: str
    classes: int
    size: int
    batch_size: int
    learning_rate: float
    steps: int = 600
    blocks: int | None = None
    bf16: bool = False

    @property
    def has_images(self) -> bool:
        return self.data.startswith("cifar")


TASKS = {
    "imdb": Task("imdb", MINILM, 2, 256, 8, 1e-4),
    "ohsumed": Task("ohsumed", MINILM, 23, 256, 8, 2e-4),
    "cifar10": Task("cifar10", VIT, 10, 144, 16, 1e-4),
    "cifar100": Task("cifar100", VIT, 100, 144, 16, 2e-4),
    "banking77": Task("banking77", MINILM, 77, 256, 16, 3e-4),
    "sst5": Task("sst5", MINILM, 5, 256, 16, 1e-4),
    "imdb-distilbert": Task("imdb", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 2, 256, 8, 0, 0),
    "imdb-bert": Task("imdb", "google-bert/bert-base-uncased", 2, 256, 8, 3e-5, 150),
}


def new_model(task: Task, seed: int) -> nn.Module:
    """On a CPU attention has no dropout. With it a CPU cannot fuse attention, which would flatter shorter rows."""
    tf.set_seed(seed)
    changes = {"attention_probs_dropout_prob": 0.0} if DEVICE.type == "cpu" and not task.has_images else {}
    auto = tf.AutoModelForImageClassification if task.has_images else tf.AutoModelForSequenceClassification
    config = tf.AutoConfig.from_pretrained(task.model, num_labels=task.classes, **changes)
    model = auto.from_pretrained(task.model, config=config, ignore_mismatched_sizes=True)
    if hasattr(model, "timm_model"):
        model.timm_model.set_input_size((task.size, task.size))  # resamples the positions
    if task.blocks:
        (backbone,) = backbones_in(model)
        del backbone.get_submodule(family_of(backbone).blocks)[task.blocks :]
    return model.to(DEVICE)


class Data:
    """A task's rows. The validation and test rows are the same for all seeds, and a seed orders the others.

    When `tuning`, the test rows are the validation rows and as many further training rows as the task can spare.
    """

    def __init__(self, task: Task, folder: Path, *, tuning: bool = False) -> None:
        self.task = task
        self.tokenizer = None if task.has_images else tf.AutoTokenizer.from_pretrained(task.model)
        rows = _read(folder / task.data, "train")
        self.validation, self.train = rows[:VALIDATION_ROWS], rows[VALIDATION_ROWS:]
        if tuning:
            self.test = rows[:TEST_ROWS] if len(rows) > 4 * TEST_ROWS else self.validation
            self.train = rows[len(self.test) :]
        else:
            self.test = _read(folder / task.data, "test")[:TEST_ROWS]

    def training_batches(self, seed: int) -> Iterator[Batch]:
        order = random.Random(seed)
        while True:
            rows = order.sample(self.train, len(self.train))
            yield from self.batches(rows[: len(rows) - len(rows) % self.task.batch_size])

    def batches(self, rows: list[dict[str, Any]], size: int | None = None) -> Iterator[Batch]:
        size = size or self.task.batch_size
        for start in range(0, len(rows), size):
            yield self._collate(rows[start : start + size])

    def _collate(self, rows: list[dict[str, Any]]) -> Batch:
        labels = _on_device(torch.tensor([row.get("label", row.get("fine_label")) for row in rows]))
        if self.tokenizer:
            texts = [row["text"] for row in rows]
            encoded = self.tokenizer(texts, truncation=True, max_length=self.task.size, padding=True)
            return {name: _on_device(torch.tensor(values)) for name, values in encoded.items()} | {"labels": labels}
        images = _on_device(torch.stack([_pixels(row["img"]["bytes"]) for row in rows]))
        return {"pixel_values": interpolate(images / 127.5 - 1, self.task.size, mode="bilinear"), "labels": labels}


@cache
def _read(folder: Path, split: str) -> list[dict[str, Any]]:
    files = sorted(folder.glob(f"{split}-*.parquet"))
    if not files:
        raise SystemExit(f"{folder} has no {split}-*.parquet. Give --data a folder with a subfolder for each data set.")
    rows = pa.concat_tables(map(pq.read_table, files)).to_pylist()
    random.Random(0).shuffle(rows)
    return rows


def _pixels(file: bytes) -> Tensor:
    image = Image.open(io.BytesIO(file)).convert("RGB")
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
    return pixels.view(image.height, image.width, 3).permute(2, 0, 1)


def _on_device(values: Tensor) -> Tensor:
    return values.to(DEVICE, non_blocking=True)


def precision_of(task: Task) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=task.bf16)


def train(model: nn.Module, task: Task, batches: Iterator[Batch], after_step: Callable[[Tensor], Any]) -> None:
    """AdamW with a linear schedule and clipping, as `Trainer` has them."""
    optimizer = torch.optim.AdamW(model.parameters(), task.learning_rate, weight_decay=0.01, fused=True)
    schedule = tf.get_linear_schedule_with_warmup(optimizer, task.steps // 10, task.steps)
    model.train()
    for _ in range(task.steps):
        with precision_of(task):
            loss = model(**next(batches)).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        after_step(loss)


def train_skipping(
    model: nn.Module,
    task: Task,
    batches: Iterator[Batch],
    held_out: list[Batch],
    share: bool | float,
    *,
    keeps_networks: bool,
    pause: Callable[[], Any] = lambda: None,
) -> Any:
    """The same run under `steer`, with no method but skipping, whose result this returns."""
    if keeps_networks:
        hd.patch_model(model, skip_tokens=share)

    def held_out_loss(model: nn.Module, batch: Batch) -> Tensor:
        with precision_of(task):
            return model(**batch).loss

    def after_step(loss: Tensor) -> None:
        steering.step(loss)
        pause()

    options: dict[str, Any] = {"skip_tokens": share, "head_start": False, "calibrate": False}
    with hd.steer(model, held_out=held_out, loss_fn=held_out_loss, total_steps=task.steps, **options) as steering:
        train(model, task, batches, after_step)
    return steering.results["skipping"]


@torch.no_grad()
def predict(model: nn.Module, task: Task, batches: Iterator[Batch]) -> tuple[Tensor, Tensor]:
    """Return the logits and the labels."""
    model.eval()
    with precision_of(task):
        pairs = [(model(**batch).logits.float(), batch["labels"]) for batch in batches]
    logits, labels = zip(*pairs, strict=True)
    return torch.cat(logits), torch.cat(labels)
