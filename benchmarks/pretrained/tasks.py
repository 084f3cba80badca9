"""The tasks of the pretrained benchmark: each one's data, model and training length.

This needs only torch, transformers, peft, timm and pyarrow. The data are Parquet files, in a folder for each set.
"""

import io
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import timm
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

Row = dict[str, Any]
MINILM = "sentence-transformers/paraphrase-MiniLM-L3-v2"
MINILM_6 = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
PYTHIA = "EleutherAI/pythia-14m"
CLASSES, VALUES, TAGS, IMAGES, ANSWERS = "classes", "values", "tags", "images", "answers"
IGNORED = -100


@dataclass(frozen=True)
class Task:
    """One fine-tune. `form` says what the model predicts, and `size` is the limit on tokens or an image's side."""

    data: str
    model: str
    form: str
    columns: tuple[str, ...]
    rows: int
    epochs: int
    learning_rate: float
    size: int = 64
    batch_size: int = 16
    validation_rows: int = 500
    test_rows: int = 1500


PAIR = ("sentence1", "sentence2")
TASKS = {
    "sst5": Task("sst5", MINILM, CLASSES, ("text",), 1600, 3, 3e-4),
    "cola": Task("cola", MINILM_6, CLASSES, ("sentence",), 1600, 3, 1e-4),
    "mrpc": Task("mrpc", RERANKER, CLASSES, PAIR, 800, 3, 2e-4, size=80, test_rows=1000),
    "stsb": Task("stsb", RERANKER, VALUES, PAIR, 960, 4, 1e-4),
    "banking77": Task("banking77", MINILM, CLASSES, ("text",), 2000, 4, 1e-3),
    "emotion": Task("emotion", MINILM, CLASSES, ("text",), 1600, 3, 3e-4),
    "wnut17": Task("wnut17", MINILM, TAGS, ("tokens",), 1280, 3, 3e-4),
    "banking77-few": Task("banking77", MINILM, CLASSES, ("text",), 400, 20, 1e-3),
    "emotion-few": Task("emotion", MINILM, CLASSES, ("text",), 256, 16, 1e-4),
    "cifar100": Task("cifar100", VIT, IMAGES, ("img",), 1600, 4, 3e-4, batch_size=32),
    "gsm8k": Task("gsm8k", PYTHIA, ANSWERS, ("question", "answer"), 192, 5, 5e-4, 96, 4, 48, 150),
}


@dataclass(frozen=True)
class Prepared:
    """A task's model and rows for one seed."""

    model: nn.Module
    collator: Callable[[list[Row]], Any]
    train: list[Row]
    validation: list[Row]
    test: list[Row]


class ImageClassifier(nn.Module):
    """A timm model with the interface that `Trainer` expects. It enlarges the images itself, to save memory."""

    def __init__(self, name: str, classes: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.net = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=classes, img_size=side)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.net(interpolate(pixel_values / 127.5 - 1, self.side, mode="bilinear"))
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def prepare(task: Task, folder: Path, seed: int) -> Prepared:
    """The seed draws the training and validation rows and the new weights. The test rows are the same for all seeds."""
    train = _read(folder / task.data, "train", seed)
    validation = _read(folder / task.data, "validation", seed)
    test = _read(folder / task.data, "test", 0)
    tf.set_seed(seed)
    model, collator, encode = _build(task, train)
    if not validation:
        cut = 10 * task.validation_rows if task.form == ANSWERS else task.validation_rows
        validation, train = train[:cut], train[cut:]
    counts = (task.rows, task.validation_rows, task.test_rows)
    parts = (_first(rows, encode, count) for rows, count in zip((train, validation, test), counts, strict=True))
    return Prepared(model, collator, *parts)


def _read(folder: Path, split: str, seed: int) -> list[Row]:
    files = sorted(folder.glob(f"{split}-*.parquet"))
    if not files and split != "validation":
        raise SystemExit(f"{folder} has no {split}-*.parquet. Give --data a folder with a subfolder for each data set.")
    rows = pa.concat_tables(map(pq.read_table, files)).to_pylist() if files else []
    random.Random(seed).shuffle(rows)
    return rows


def _first(rows: list[Row], encode: Callable[[Row], Row | None], count: int) -> list[Row]:
    encoded: list[Row] = []
    for row in rows:
        if len(encoded) < count and (example := encode(row)):
            encoded.append(example)
    return encoded


def _build(task: Task, rows: list[Row]) -> tuple[nn.Module, Callable[[list[Row]], Any], Callable[[Row], Row | None]]:
    """The model, its collator, and a function from a row of the file to an example."""
    if task.form == IMAGES:
        return ImageClassifier(task.model, 100, task.size), tf.default_data_collator, _encode_image
    tokenizer = tf.AutoTokenizer.from_pretrained(task.model, add_prefix_space=task.form == TAGS)

    def encode_answer(row: Row) -> Row | None:
        question = tokenizer(row["question"] + "\n")["input_ids"]
        answer = [*tokenizer(row["answer"])["input_ids"], tokenizer.eos_token_id]
        if len(question + answer) > task.size:
            return None
        return {"input_ids": question + answer, "labels": [IGNORED] * len(question) + answer}

    def encode_tags(row: Row) -> Row:
        encoded = tokenizer(row["tokens"], is_split_into_words=True, truncation=True, max_length=task.size)
        words = encoded.word_ids()
        starts = [word is not None and word != before for word, before in zip(words, [None, *words], strict=False)]
        labels = [row["ner_tags"][word] if start else IGNORED for word, start in zip(words, starts, strict=True)]
        return {**encoded, "labels": labels}

    def encode_text(row: Row) -> Row:
        texts = (row[column] for column in task.columns)
        return {**tokenizer(*texts, truncation=True, max_length=task.size), "labels": row["label"]}

    if task.form == ANSWERS:
        tokenizer.pad_token = tokenizer.eos_token
        model = tf.AutoModelForCausalLM.from_pretrained(task.model, dtype=torch.float32)
        adapters = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        return get_peft_model(model, adapters), tf.DataCollatorForSeq2Seq(tokenizer), encode_answer
    if task.form == TAGS:
        tags = 1 + max(tag for row in rows for tag in row["ner_tags"])
        model = tf.AutoModelForTokenClassification.from_pretrained(task.model, num_labels=tags)
        collator, encode = tf.DataCollatorForTokenClassification(tokenizer), encode_tags
    else:
        outputs = 1 if task.form == VALUES else 1 + max(row["label"] for row in rows)
        model = tf.AutoModelForSequenceClassification.from_pretrained(
            task.model, num_labels=outputs, ignore_mismatched_sizes=True
        )
        collator, encode = tf.DataCollatorWithPadding(tokenizer), encode_text
    model.get_input_embeddings().requires_grad_(False)
    return model, collator, encode


def _encode_image(row: Row) -> Row:
    image = Image.open(io.BytesIO(row["img"]["bytes"])).convert("RGB")
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(image.height, image.width, 3)
    return {"pixel_values": pixels.permute(2, 0, 1), "labels": row["fine_label"]}
