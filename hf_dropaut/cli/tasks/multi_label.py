"""Any number of labels for each text or image."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from hf_dropaut.errors import DropAutError, brief

from ..data.batching import Batch
from ..data.cells import as_list
from ..data.columns import Columns, find_column, infer_columns, sample_of
from ..data.files import Table
from ..data.labels import check_several, class_name, is_fraction, number_in, plain, spellings, unknown_label
from ..data.processors import encode
from ..data.settings import DataSettings
from ..data.splits import Reader
from .base import Inputs, Metric, Predictions, Task, logits_for, quoted, uncertainties

_MARKS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_BITS = 32
_ROWS_UNPACKED = 256


class _Sets(Reader):
    """A column of lists or of names joined by commas, semicolons or bars; or a column of 0 and 1 for each label."""

    def columns(self, table: Table, settings: DataSettings) -> Columns:
        given, sample = settings.label_column, sample_of(table)
        if given and given not in table.names and "," in given:
            names = [find_column(table, name.strip()) for name in given.split(",")]
        elif given or {"label", "labels"}.intersection(map(str.casefold, table.names)):
            names = []
        else:
            names = [name for name in table.names if all(_mark(value) is not None for value in sample[name])]
        if len(names) < 2:
            return infer_columns(table, settings)
        with_one_label = replace(table, rows=table.rows.remove_columns(names[1:]))
        columns = infer_columns(with_one_label, replace(settings, label_column=names[0]))
        return replace(columns, more_labels=tuple(names[1:]))

    def classes(self, table: Table, columns: Columns) -> list[str]:
        if columns.more_labels:
            return [columns.label, *columns.more_labels]
        names = {name for row in _names(table, columns.label) for name in row}
        fractions = list(filter(is_fraction, names))
        if fractions and all(0 <= float(name.replace(",", ".")) <= 1 for name in fractions):
            raise DropAutError(
                f"{table.origin}: the label {min(fractions)[:40]} looks like a probability. Write 0 or 1, or names."
            )
        names = set(spellings(names).values())
        cases = Counter(name.casefold() for name in names)
        for name in sorted(name for name in names if cases[name.casefold()] > 1):
            raise DropAutError(f"{table.origin}: the label {brief(name, 40)!r} also occurs in another case. Use one.")
        check_several(names, table, columns.label)
        return sorted(names, key=lambda name: (number_in(name), name.casefold()))

    def labels(self, table: Table, columns: Columns, classes: list[str]) -> np.ndarray:
        """The ids of each row's labels."""
        rows = _marked(table, columns) if columns.more_labels else _listed(table, columns.label, classes)
        return np.fromiter((np.array(sorted(ids), np.int32) for ids in rows), object, len(table.rows))


def _marked(table: Table, columns: Columns) -> Iterator[set[int]]:
    names = [columns.label, *columns.more_labels]
    batches = table.rows.select_columns(names).iter(table.batch_size)
    for row, values in enumerate(row for batch in batches for row in zip(*map(batch.get, names), strict=True)):
        marks = list(map(_mark, values))
        if None in marks:
            position = marks.index(None)
            raise DropAutError(
                f"{table.where(row)}: {names[position]!r} is {brief(values[position], 40)!r}. Write 0 or 1."
            )
        yield {position for position, mark in enumerate(marks) if mark}


def _listed(table: Table, column: str, classes: list[str]) -> Iterator[set[int]]:
    ids = {name: index for index, name in enumerate(classes)}
    for row, typed in enumerate(_names(table, column)):
        names = [name if name in ids else plain(name) for name in typed]
        for name in set(names) - ids.keys():
            raise unknown_label(name, table.where(row))
        yield {ids[name] for name in names}


def _mark(value: Any) -> int | None:
    return _MARKS.get(str(value).strip().lower())


def _names(table: Table, column: str) -> Iterator[list[str]]:
    """Lists that all have one length, and hold only 0 and 1, mark positions."""
    feature, lists = table.rows.features[column], [as_list(value) for value in sample_of(table)[column]]
    width = len(lists[0] or ())
    are_marks = width > 1 and all(items and len(items) == width and None not in map(_mark, items) for items in lists)
    for row, value in enumerate(table.values(column)):
        items = as_list(value, feature)
        if items is None:
            items = re.split("[,;|]", "" if value is None else str(value))
        elif are_marks:
            items = [position for position, item in enumerate(items) if _mark(item)]
        with table.blaming(row):
            names = [class_name(item, None) for item in items if str(item).strip()]
        yield names


class MultiLabel(Task):
    name, noun, verb, reader = "multi-label", "multi-label classifier", "classify", _Sets()
    problem_type = "multi_label_classification"
    metrics = {
        "f1": Metric("Micro-F1", higher_is_better=True),
        "macro_f1": Metric("Macro-F1", higher_is_better=True),
        "exact_match": Metric("Exact match", ".2%", higher_is_better=True),
        "log_loss": Metric("Log-loss"),
    }

    def suits(self, table: Table, settings: DataSettings) -> bool:
        columns, sample = self.reader.columns(table, settings), sample_of(table)
        if columns.more_labels:  # one flag beside a column of classes is no such case
            unused = len(table.names) - len(columns.inputs) - len(columns.more_labels) - 1
            return unused <= 1 and len(columns.more_labels) > 1
        has_lists = all(as_list(value) is not None for value in sample[columns.label])
        return has_lists and (columns.is_image or not any(map(as_list, sample[columns.inputs[0]])))

    def target_of(self, batch: Batch, classes: Sequence[str], processor: Any) -> str:
        return quoted(", ".join(name for name, mark in zip(classes, batch["labels"][0], strict=True) if mark))

    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        scores = logits_for(model, batch)
        targets = batch["labels"].to(scores.device) * (1 - smoothing) + smoothing / 2
        return binary_cross_entropy_with_logits(scores, targets)

    def measure(self, model: nn.Module, batch: Batch, samples: int) -> Tensor:
        scores, targets = logits_for(model, batch).cpu(), batch["labels"]
        losses = binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(1, keepdim=True)
        size = torch.full_like(losses, scores.shape[1])
        return torch.cat([losses.double(), size.double(), _packed(scores > 0), _packed(targets > 0)], 1)

    def summarise(self, rows: np.ndarray) -> dict[str, float]:
        size = int(rows[0, 1])
        predicted, true = np.split(rows[:, 2:].astype(np.uint32), 2, axis=1)
        hits = 2 * _counts(predicted & true, size)
        totals = _counts(predicted, size) + _counts(true, size)
        return {
            "f1": float(hits.sum() / max(totals.sum(), 1)),
            "macro_f1": float(np.mean(hits / np.maximum(totals, 1))),
            "exact_match": float((true == predicted).all(1).mean()),
            "log_loss": float(rows[:, 0].mean()),
        }

    def predict(self, model: Any, processor: Any, inputs: Inputs, samples: int | None, mean: str) -> Predictions:
        batch = encode(model.config, processor, inputs)
        probabilities = logits_for(model, batch).sigmoid()
        extra = uncertainties(model, batch, samples, mean)
        for row, values in enumerate(probabilities.tolist()):
            by_label = {model.config.id2label[index]: value for index, value in enumerate(values)}
            figures = {key: float(value[row]) for key, value in extra.items()}
            labels = [name for name, probability in by_label.items() if probability > 0.5]
            yield {"labels": labels, **figures, "probabilities": by_label}

    def usage(self, is_image: bool, pairs: bool, config: Any = None) -> str:
        return super().usage(is_image, pairs) + ", top_k=None" * (not is_image)


def _packed(marks: Tensor) -> Tensor:
    """Each row's marks as the bits of a few numbers, since a row is kept for every example that is scored."""
    padded = np.pad(marks.numpy(), ((0, 0), (0, -marks.shape[1] % _BITS)))
    return torch.from_numpy(np.packbits(padded, axis=1).view(np.uint32).astype(np.float64))


def _counts(packed: np.ndarray, size: int) -> np.ndarray:
    """How many rows have each label."""
    counts = np.zeros(size, np.int64)
    for start in range(0, len(packed), _ROWS_UNPACKED):
        bits = np.ascontiguousarray(packed[start : start + _ROWS_UNPACKED]).view(np.uint8)
        counts += np.unpackbits(bits, axis=1, count=size).sum(0, dtype=np.int64)
    return counts


TASK = MultiLabel()
