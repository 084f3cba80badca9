"""Labels, as words or numbers, turned into class ids."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import ClassLabel

from ..errors import DropAutError
from .files import Table

_WHOLE = re.compile(r"([-+]?\d+)(?:[.,]0{1,2})?")
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+)", re.IGNORECASE)
_LIST = re.compile(r"\[.*\]")
_SEPARATORS = re.compile(r"\s*[,;|]\s*")
_PLACEHOLDER = re.compile(r"[-+]?inf(inity)?|nan|n/?a|null|none|[-?]|#.+", re.IGNORECASE)  # "#N/A" is a spreadsheet's
_MANY_CLASSES = 20


@dataclass(frozen=True)
class Labels:
    """The distinct labels of a table in order of appearance, and each row's index among them."""

    table: Table
    names: list[str]
    codes: np.ndarray

    def first_row(self, name: str) -> str:
        return self.table.where(int(np.argmax(self.codes == self.names.index(name))))

    def ids(self, classes: list[str]) -> np.ndarray:
        """Each row's position in `classes`."""
        known = {name.casefold(): index for index, name in enumerate(classes)} | {n: i for i, n in enumerate(classes)}
        for name in self.names:
            if name not in known and name.casefold() not in known:
                raise DropAutError(
                    f"{self.first_row(name)}: the class {name!r} never occurs in the training data. "
                    "Correct the label, or add training examples of it."
                )
        return np.array([known.get(name, known.get(name.casefold())) for name in self.names])[self.codes]


def is_unlabelled(table: Table, column: str) -> bool:
    """Hub data sets hide their test labels as -1."""
    return isinstance(table.rows.features[column], ClassLabel) and all(value == -1 for value in table.values(column))


def read_labels(table: Table, column: str) -> Labels:
    feature = table.rows.features[column]
    names: dict[str, int] = {}
    codes = np.empty(len(table.rows), dtype=np.int64)
    for index, value in enumerate(table.values(column)):
        try:
            codes[index] = names.setdefault(_name_of(value, feature), len(names))
        except DropAutError as error:
            raise DropAutError(f"{table.where(index)}: {error}") from None
    return Labels(table, list(names), codes)


def classes_of(labels: Labels, column: str) -> list[str]:
    """The training data's classes: in the data set's own order if it has one, else by number or by alphabet."""
    names, origin = labels.names, labels.table.origin
    if len(names) < 2:
        raise DropAutError(f"{origin}: every row has the label {names[0]!r}. Training needs two classes or more.")
    if isinstance(feature := labels.table.rows.features[column], ClassLabel):
        return sorted(names, key=feature.str2int)
    _check_are_classes(labels, column)
    return sorted(names, key=int if all(map(_WHOLE.fullmatch, names)) else str.casefold)


def _name_of(value: Any, feature: Any) -> str:
    if isinstance(feature, ClassLabel) and value is not None and value >= 0:
        return feature.names[value]
    is_missing = value is None or isinstance(feature, ClassLabel) or value != value  # NaN
    text = "" if is_missing else unicodedata.normalize("NFC", str(value)).strip()  # macOS decomposes accents
    if not text:
        raise DropAutError("the label is empty. Fill it in, or delete the row.")
    if isinstance(value, list) or _LIST.fullmatch(text):
        raise DropAutError(f"the label {text[:40]} is a list. Multi-label targets are not supported: give one class.")
    if whole := _WHOLE.fullmatch(text):
        return str(int(whole[1]))
    if _FRACTION.fullmatch(text):
        raise DropAutError(
            f"the label {text[:40]} is not a whole number. Regression and multi-label targets are not supported: "
            "give each row one class."
        )
    return text.lower() if text.lower() in ("true", "false") else text  # JSON, Python and spreadsheets differ in case


def _check_are_classes(labels: Labels, column: str) -> None:
    names, spellings = labels.names, dict[str, str]()
    for name in names:
        spelling = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()) or name
        if (other := spellings.setdefault(spelling, name)) != name:
            raise DropAutError(
                f"{labels.first_row(name)}: the labels {name!r} and {other!r} differ only in case, spacing, "
                "character width or a full stop. Use one."
            )
    words = [name for name in names if not _WHOLE.fullmatch(name)]
    if 0 < len(words) < len(names) and all(map(_PLACEHOLDER.fullmatch, words)):
        raise DropAutError(
            f"{labels.first_row(words[0])}: among numbers, the label {words[0]!r} looks like a missing value. "
            "Fill it in, delete the row, or give that class a number."
        )
    seen = {name.casefold(): name for name in names}
    for name in names:
        parts = _SEPARATORS.split(name.casefold())
        if len(parts) > 1 and all(part in seen for part in parts):
            raise DropAutError(
                f"{labels.first_row(name)}: the label {name!r} joins several classes. "
                "Multi-label targets are not supported: give each row one class."
            )
    if column.casefold() in seen:
        raise DropAutError(
            f"{labels.first_row(seen[column.casefold()])}: the label is the same as its column's name, {column!r}. "
            "The file needs exactly one header row, at the top."
        )
    if len(names) > max(_MANY_CLASSES, len(labels.codes) / 2):
        raise DropAutError(
            f"{labels.table.origin}: column {column!r} has {len(names):,} different values in {len(labels.codes):,} "
            "rows. Regression targets are not supported: name a column of classes with --label_column."
        )
