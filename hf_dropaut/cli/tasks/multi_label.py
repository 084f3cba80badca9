"""Any number of labels for each text or image."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from hf_dropaut.batches import logits_of, run
from hf_dropaut.errors import DropAutError, brief
from hf_dropaut.inference import mc_predict

from ..data.batching import Batch
from ..data.cells import as_list
from ..data.columns import Columns, column_names, find_column, infer_columns, sample_of
from ..data.files import Table
from ..data.labels import class_name
from ..data.processors import encode
from ..data.settings import DataSettings
from ..data.splits import Reader, Splits
from .base import Metric, Task

PROBLEM = "multi_label_classification"
_MARKS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


class _Sets(Reader):
    """A column of lists or of names joined by commas, semicolons or bars; or a column of 0 and 1 for each label."""

    def columns(self, table: Table, settings: DataSettings) -> Columns:
        given, sample = settings.label_column, sample_of(table)
        if given and given not in column_names(table) and "," in given:
            names = [find_column(table, name.strip()) for name in given.split(",")]
        elif given or {"label", "labels"}.intersection(map(str.casefold, column_names(table))):
            names = []
        else:
            names = [name for name in column_names(table) if all(_mark(value) is not None for value in sample[name])]
        if len(names) < 2:
            return infer_columns(table, settings)
        columns = infer_columns(
            replace(table, rows=table.rows.remove_columns(names[1:])), replace(settings, label_column=names[0])
        )
        return replace(columns, more_labels=tuple(names[1:]))

    def classes(self, table: Table, columns: Columns) -> list[str]:
        if columns.more_labels:
            return [columns.label, *columns.more_labels]
        names = {name for row in _names(table, columns.label) for name in row}
        for name in names:
            if sum(other.casefold() == name.casefold() for other in names) > 1:
                raise DropAutError(
                    f"{table.origin}: the label {brief(name, 40)!r} also occurs in another case. Use one."
                )
        if len(names) < 2:
            raise DropAutError(
                f"{table.origin}: column {columns.label!r} has fewer than two labels. Check --label_column."
            )
        return sorted(names, key=lambda name: (int(name) if name.isdigit() else -1, name.casefold()))

    def labels(self, table: Table, columns: Columns, classes: list[str]) -> np.ndarray:
        targets, ids = np.zeros((len(table.rows), len(classes)), np.float32), {n: i for i, n in enumerate(classes)}
        for position, column in enumerate((columns.label, *columns.more_labels) if columns.more_labels else ()):
            for row, value in enumerate(table.values(column)):
                if (mark := _mark(value)) is None:
                    raise DropAutError(f"{table.where(row)}: {column!r} is {brief(value, 40)!r}. Write 0 or 1.")
                targets[row, position] = mark
        for row, names in enumerate(() if columns.more_labels else _names(table, columns.label)):
            for name in set(names) - ids.keys():
                raise DropAutError(
                    f"{table.where(row)}: the label {brief(name, 40)!r} never occurs in the training data. "
                    "Correct it, or add training examples of it."
                )
            targets[row, [ids[name] for name in names]] = 1
        return targets


def _mark(value: Any) -> int | None:
    return _MARKS.get(str(value).strip().lower())


def _names(table: Table, column: str) -> Iterator[list[str]]:
    """Lists that all have one length, and hold only 0 and 1, mark positions."""
    feature, lists = table.rows.features[column], [as_list(value) for value in sample_of(table)[column]]
    are_marks = all(
        items and len(items) == len(lists[0] or ()) > 1 and None not in map(_mark, items) for items in lists
    )
    for row, value in enumerate(table.values(column)):
        items = as_list(value, feature)
        if items is None:
            items = re.split("[,;|]", "" if value is None else str(value))
        elif are_marks:
            items = [position for position, item in enumerate(items) if _mark(item)]
        try:
            yield [class_name(item, None) for item in items if str(item).strip()]
        except DropAutError as error:
            raise DropAutError(f"{table.where(row)}: {error}") from None


class MultiLabel(Task):
    name, noun, verb, reader = "multi-label", "multi-label classifier", "classify", _Sets()
    metrics = {
        "f1": Metric("Micro-F1", higher_is_better=True),
        "macro_f1": Metric("Macro-F1", higher_is_better=True),
        "exact_match": Metric("Exact match", ".2%", higher_is_better=True),
        "log_loss": Metric("Log-loss"),
    }

    def recognises(self, config: Any) -> bool:
        return getattr(config, "problem_type", None) == PROBLEM

    def suits(self, table: Table, settings: DataSettings) -> bool:
        columns, sample = self.reader.columns(table, settings), sample_of(table)
        if columns.more_labels:  # one flag beside a column of classes is no such case
            return (
                len(column_names(table)) <= len(columns.more_labels) + len(columns.inputs) + 2
                and len(columns.more_labels) > 1
            )
        has_lists = all(as_list(value) is not None for value in sample[columns.label])
        return has_lists and (columns.is_image or not any(map(as_list, sample[columns.inputs[0]])))

    def configure(self, config: Any, splits: Splits) -> None:
        super().configure(config, splits)
        config.problem_type = PROBLEM

    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        scores = _scores(model, batch)
        return binary_cross_entropy_with_logits(
            scores, batch["labels"].to(scores.device) * (1 - smoothing) + smoothing / 2
        )

    def measure(self, model: nn.Module, batch: Batch, samples: int) -> Tensor:
        scores, targets = _scores(model, batch).cpu(), batch["labels"]
        losses = binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(1, keepdim=True)
        return torch.cat([losses, scores > 0, targets], 1)

    def summarise(self, rows: np.ndarray) -> dict[str, float]:
        predicted, true = np.split(rows[:, 1:].astype(int), 2, axis=1)
        return {
            "f1": float(f1_score(true, predicted, average="micro", zero_division=0)),
            "macro_f1": float(f1_score(true, predicted, average="macro", zero_division=0)),
            "exact_match": float((true == predicted).all(1).mean()),
            "log_loss": float(rows[:, 0].mean()),
        }

    def predict(
        self, model: Any, processor: Any, inputs: Sequence[Sequence[Any]], samples: int | None, mean: str
    ) -> Iterator[dict[str, Any]]:
        batch = encode(model.config, processor, inputs)
        extra = {} if samples is None else dict(vars(mc_predict(model, batch, samples=samples, mean=mean)))
        probabilities = extra.pop("probabilities") if extra else _scores(model, batch).sigmoid()
        for row, values in enumerate(probabilities.tolist()):
            by_label = {model.config.id2label[index]: value for index, value in enumerate(values)}
            uncertainties = {key: float(value[row]) for key, value in extra.items()}
            yield {
                "labels": [name for name, p in by_label.items() if p > 0.5],
                **uncertainties,
                "probabilities": by_label,
            }

    def usage(self, is_image: bool, pairs: bool) -> str:
        return super().usage(is_image, pairs) + ", top_k=None" * (not is_image)


def _scores(model: nn.Module, batch: Any) -> Tensor:
    return logits_of(run(model, batch)[0]).float()


TASK = MultiLabel()
