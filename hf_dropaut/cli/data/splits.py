"""The three splits of a run: which rows, and their classes."""

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from datasets import Dataset, Image

from hf_dropaut.errors import DropAutError
from hf_dropaut.progress import with_progress

from .cells import image_source
from .columns import Columns, infer_columns
from .copies import Copies, mark_of
from .files import Table
from .labels import classes_of, labelled_rows, read_labels
from .records import check_length
from .settings import DataSettings
from .sources import load_tables

SMALL_VALIDATION = 50


@dataclass(frozen=True)
class Split:
    """Some rows of a table, with the label of each: a class id, or what the task's `Reader` makes of it."""

    table: Table
    columns: Columns
    indices: np.ndarray
    labels: np.ndarray
    class_count: int = 0

    def __len__(self) -> int:
        return len(self.indices)

    def subset(self, positions: np.ndarray) -> "Split":
        return replace(self, indices=self.indices[positions], labels=self.labels[positions])

    def inputs(self) -> Dataset:
        """The input columns of these rows, with images left undecoded, and a language model's answers."""
        rows = self.table.rows.select_columns([*self.columns.inputs, *self.columns.answers, *self.columns.extras])
        for name, feature in rows.features.items():
            if isinstance(feature, Image):
                rows = rows.cast_column(name, Image(decode=False))
        return rows.select(self.indices)

    def blaming(self, position: int) -> AbstractContextManager[None]:
        return self.table.blaming(self.indices[position])

    def contents(self, stage: str) -> Iterator[list[Any]]:
        """Each row's texts, or the bytes of its image. `stage` is what a progress bar shows."""
        batches = self.inputs().remove_columns(list(self.columns.extras)).iter(self.table.batch_size)
        rows = (row for batch in batches for row in zip(*batch.values(), strict=True))
        for position, row in enumerate(with_progress(rows, stage, len(self))):
            with self.blaming(position):
                contents = [self._content(cell) for cell in row]
            yield contents

    def _content(self, cell: Any) -> str | bytes:
        if not self.columns.is_image:
            check_length(text := self.columns.text_of(cell))
            return text
        try:
            source = image_source(cell, self.table.folder)
            return source if isinstance(source, bytes) else source.read_bytes()
        except (DropAutError, OSError):  # decoding names the row and the cause, if the row is used
            return str(cell)

    @cached_property
    def marks(self) -> np.ndarray:
        """A number for each row, which its copies share."""
        inputs = (row[: len(self.columns.inputs)] for row in self.contents("Finding copies"))
        return np.fromiter(map(mark_of, inputs), np.uint64, len(self))


@dataclass(frozen=True)
class Splits:
    train: Split
    validation: Split
    test: Split
    classes: list[str]

    def parts(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def test_in_train(self) -> np.ndarray:
        """Whether each test row has a copy among the training rows, as a user's own test file may."""
        return np.isin(self.test.marks, self.train.marks)

    def digest(self) -> str:
        """A hash of all that training sees: the classes, and the train and validation rows in their order."""
        digest = hashlib.sha256(json.dumps([self.classes, len(self.train)]).encode())
        for part in (self.train, self.validation):
            for contents, label in zip(part.contents("Checking the data"), part.labels, strict=True):
                for content in (*contents, str(label.tolist())):
                    data = content if isinstance(content, bytes) else content.encode(errors="replace")
                    digest.update(len(data).to_bytes(8) + data)
        return digest.hexdigest()


class Reader:
    """What a task reads from a table. This one reads one class for each row."""

    def columns(self, table: Table, settings: DataSettings) -> Columns:
        return infer_columns(table, settings)

    def classes(self, table: Table, columns: Columns) -> list[str]:
        return classes_of(read_labels(table, columns.label), columns.label)

    def labels(self, table: Table, columns: Columns, classes: list[str]) -> np.ndarray:
        return read_labels(table, columns.label).ids(classes)


def load_splits(settings: DataSettings, seed: int, reader: Reader | None = None) -> Splits:
    """Read and check the data. A missing validation or test split is carved from train, stratified by class."""
    tables, reader = load_tables(settings), reader or Reader()
    columns = reader.columns(tables["train"], settings)
    table = labelled_rows(tables["train"], columns.label) or tables["train"]
    classes = reader.classes(table, columns)
    carving = _Carving(_whole(table, columns, classes, reader), split_copies=settings.split_copies)
    total = len(table.rows)
    held_out = {}
    fractions = {"test": settings.test_fraction, "validation": settings.validation_fraction}
    for stream, (name, fraction) in enumerate(fractions.items()):
        limit = (settings.max_test_samples if name == "test" else None) or settings.max_eval_samples
        rng = np.random.default_rng([seed, stream])
        if name in tables and (given := _given_split(tables[name], columns, classes, reader)):
            held_out[name] = sample(given, limit, rng)
        else:
            held_out[name] = carving.hold_out(min(max(1, round(fraction * total)), limit or total), rng)
    train = carving.rest(settings.max_train_samples, np.random.default_rng([seed, 2]))
    if len(held_out["validation"]) < SMALL_VALIDATION:
        warnings.warn(
            f"The validation set has only {len(held_out['validation'])} examples, so steering and the choice of the "
            f"best epoch will be noisy. Use at least {SMALL_VALIDATION}: "
            "see --validation_fraction and --validation_file.",
            stacklevel=2,
        )
    rng = np.random.default_rng([seed, 3])
    train = _noisy(train, settings.label_noise, len(classes), rng)
    validation = _noisy(held_out["validation"], settings.label_noise, len(classes), rng)
    return Splits(train, validation, held_out["test"], classes)


def _noisy(split: Split, share: float, classes: int, rng: np.random.Generator) -> Split:
    if not share:
        return split
    if not classes or strata(split.labels) is not split.labels:
        raise DropAutError("--label_noise needs one class for each row. Leave it out for this task.")
    drawn = rng.integers(classes, size=len(split), dtype=split.labels.dtype)
    return replace(split, labels=np.where(rng.random(len(split)) < share, drawn, split.labels))


def _given_split(table: Table, columns: Columns, classes: list[str], reader: Reader) -> Split | None:
    columns = columns.in_table(table)
    labelled = labelled_rows(table, columns.label)
    return None if labelled is None else _whole(labelled, columns, classes, reader)


def _whole(table: Table, columns: Columns, classes: list[str], reader: Reader) -> Split:
    return Split(table, columns, np.arange(len(table.rows)), reader.labels(table, columns, classes), len(classes))


def strata(labels: np.ndarray) -> np.ndarray:
    """Class ids as they are. Any other labels count as one class."""
    return labels if labels.ndim == 1 and labels.dtype.kind == "i" else np.zeros(len(labels), np.int64)


def stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order that starts with one row of each class. After that, any prefix or suffix is stratified."""
    labels, shuffled = strata(labels), rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    rank = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    progress = np.where(rank == 0, -1, (rank + 0.5) / np.repeat(counts, counts))
    return by_class[np.lexsort((rng.random(len(labels)), progress))]


def sample(split: Split, limit: int | None, rng: np.random.Generator) -> Split:
    if limit is None or limit >= len(split):
        return split
    return split.subset(np.sort(stratified_order(split.labels, rng)[:limit]))


class _Carving:
    """Divides a table into held-out splits and the rest, with the copies of a row on one side.

    Each random order is drawn as if there were no copies, so a few of them change only a few rows of a split.
    """

    def __init__(self, whole: Split, *, split_copies: bool) -> None:
        self._whole = whole
        self._split_copies = split_copies
        self._pool = whole.indices  # the rows that would be left if there were no copies
        self._left = np.ones(len(whole), bool)

    @cached_property
    def _copies(self) -> Copies:
        return Copies(self._whole.indices if self._split_copies else self._whole.marks)

    def _order(self, rng: np.random.Generator) -> np.ndarray:
        return self._pool[stratified_order(self._whole.labels[self._pool], rng)]

    def _remaining(self, order: np.ndarray) -> np.ndarray:
        """The rows that are left: in `order`, and then those that stayed for the sake of their copies."""
        rows = np.r_[order, np.setdiff1d(self._whole.indices, order)]
        return rows[self._left[rows]]

    def hold_out(self, size: int, rng: np.random.Generator) -> Split:
        """About `size` rows. Every class keeps one."""
        order = self._order(rng)
        remaining = self._remaining(order)
        keep = remaining[np.unique(strata(self._whole.labels)[remaining], return_index=True)[1]]
        size = min(size, len(order) - len(keep))
        rows = self._copies.take(self._remaining(order[::-1]), size, keep=keep) if size > 0 else np.zeros(0, int)
        if not len(rows):
            raise DropAutError(
                f"{self._whole.table.origin} has too few rows to hold any out, counting the copies of a row as one. "
                "Add rows, or give --validation_file and --test_file."
            )
        self._pool = np.sort(order[:-size])
        self._left = self._copies.left()
        return self._whole.subset(rows)

    def rest(self, limit: int | None, rng: np.random.Generator) -> Split:
        return self._whole.subset(np.sort(self._remaining(self._order(rng))[:limit]))


def with_validation_in_train(splits: Splits) -> Splits:
    train, validation = splits.train, splits.validation
    if validation.table is not train.table:
        raise DropAutError("--retrain_on_all needs a validation split that is carved from train. Give none.")
    indices, labels = np.r_[train.indices, validation.indices], np.r_[train.labels, validation.labels]
    order = indices.argsort()
    return replace(splits, train=replace(train, indices=indices[order], labels=labels[order]))
