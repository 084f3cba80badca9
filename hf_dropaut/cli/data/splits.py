"""The three splits of a run: which rows, and their classes."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from datasets import Dataset, Image

from hf_dropaut.errors import DropAutError

from .columns import Columns, infer_columns
from .files import Table
from .labels import classes_of, is_unlabelled, read_labels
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

    def __len__(self) -> int:
        return len(self.indices)

    def subset(self, positions: np.ndarray) -> "Split":
        return replace(self, indices=self.indices[positions], labels=self.labels[positions])

    def inputs(self) -> Dataset:
        """The input columns of these rows, with images left undecoded."""
        rows = self.table.rows.select_columns(list(self.columns.inputs))
        for name, feature in rows.features.items():
            if isinstance(feature, Image):
                rows = rows.cast_column(name, Image(decode=False))
        return rows.select(self.indices)

    def where(self, position: int) -> str:
        return self.table.where(int(self.indices[position]))


@dataclass(frozen=True)
class Splits:
    train: Split
    validation: Split
    test: Split
    classes: list[str]

    def parts(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}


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
    table = tables["train"]
    columns = reader.columns(table, settings)
    classes = reader.classes(table, columns)
    train = Split(table, columns, np.arange(len(table.rows)), reader.labels(table, columns, classes))
    total, held_out = len(train), {}
    for stream, (name, fraction, limit) in enumerate(
        [
            ("test", settings.test_fraction, settings.max_test_samples or settings.max_eval_samples),
            ("validation", settings.validation_fraction, settings.max_eval_samples),
        ]
    ):
        rng = np.random.default_rng([seed, stream])
        if given := _given_split(tables.get(name), columns, classes, reader):
            held_out[name] = sample(given, limit, rng)
        else:
            train, held_out[name] = carve(train, min(max(1, round(fraction * total)), limit or total), rng)
    train = sample(train, settings.max_train_samples, np.random.default_rng([seed, 2]))
    if len(held_out["validation"]) < SMALL_VALIDATION:
        warnings.warn(
            f"The validation set has only {len(held_out['validation'])} examples, so steering and the choice of the "
            f"best epoch will be noisy. Use at least {SMALL_VALIDATION}: "
            "see --validation_fraction and --validation_file.",
            stacklevel=2,
        )
    rng = np.random.default_rng([seed, 3])
    train, validation = (
        _noisy(part, settings.label_noise, len(classes), rng) for part in (train, held_out["validation"])
    )
    return Splits(train, validation, held_out["test"], classes)


def _noisy(split: Split, share: float, classes: int, rng: np.random.Generator) -> Split:
    if not share:
        return split
    if not classes or strata(split.labels) is not split.labels:
        raise DropAutError("--label_noise needs one class for each row. Leave it out for this task.")
    drawn = rng.integers(classes, size=len(split), dtype=split.labels.dtype)
    return replace(split, labels=np.where(rng.random(len(split)) < share, drawn, split.labels))


def _given_split(table: Table | None, columns: Columns, classes: list[str], reader: Reader) -> Split | None:
    if table is None:
        return None
    columns = columns.in_table(table)
    if columns.label and is_unlabelled(table, columns.label):
        return None
    return Split(table, columns, np.arange(len(table.rows)), reader.labels(table, columns, classes))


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


def carve(split: Split, size: int, rng: np.random.Generator) -> tuple[Split, Split]:
    """What is left, and `size` held-out rows. Every class keeps a row."""
    size = min(size, len(split) - len(np.unique(strata(split.labels))))
    if size < 1:
        raise DropAutError(
            f"{split.table.origin} has too few rows to hold any out. "
            "Add rows, or give --validation_file and --test_file."
        )
    order = stratified_order(split.labels, rng)
    return split.subset(np.sort(order[:-size])), split.subset(np.sort(order[-size:]))


def with_validation_in_train(splits: Splits) -> Splits:
    train, validation = splits.train, splits.validation
    if validation.table is not train.table:
        raise DropAutError("--retrain_on_all needs a validation split that is carved from train. Give none.")
    indices, labels = np.r_[train.indices, validation.indices], np.r_[train.labels, validation.labels]
    order = indices.argsort()
    return replace(splits, train=replace(train, indices=indices[order], labels=labels[order]))
