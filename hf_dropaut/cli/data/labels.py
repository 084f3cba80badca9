"""Labels, as words or numbers, turned into class ids."""

import re
import unicodedata
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import ClassLabel

from hf_dropaut.errors import DropAutError, brief

from .files import Table

_WHOLE = re.compile(r"([-+]?\d{1,100})(?:[.,]0{1,2})?")
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+)", re.IGNORECASE)
_LIST = re.compile(r"\[.*\]")
_SEPARATORS = re.compile(r"\s*[,;|]\s*")
_PLACEHOLDER = re.compile(r"[-+]?inf(inity)?|nan|n/?a|null|none|[-?]|#.+", re.IGNORECASE)  # "#N/A" is a spreadsheet's
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|N/D|N/B|[A-Z/0]+[!?]|¡.+!)|Err:\d+")
_PADDED = re.compile(r"0\d+")
_MANY_CLASSES = 20


@dataclass(frozen=True)
class Labels:
    """The distinct labels of a table, as typed and in order of appearance, and each row's index among them."""

    table: Table
    names: list[str]
    codes: np.ndarray

    def first_row(self, name: str) -> str:
        return self.table.where(int(np.argmax(self.codes == self.names.index(name))))

    def ids(self, classes: list[str]) -> np.ndarray:
        """Each row's position in `classes`."""
        known = {name.casefold(): index for index, name in enumerate(classes)} | {n: i for i, n in enumerate(classes)}
        ids = []
        for name in self.names:
            spelling = next((form for form in (name, plain(name), name.casefold()) if form in known), None)
            if spelling is None:
                raise DropAutError(
                    f"{self.first_row(name)}: the class {brief(name, 40)!r} never occurs in the training data. "
                    "Correct the label, or add training examples of it."
                )
            ids.append(known[spelling])
        return np.array(ids)[self.codes]

    def merged(self) -> "Labels":
        """With one spelling for each number, if all are whole: programs write 1 as 1.0 in a column that has gaps."""
        if any(map(is_fraction, self.names)):
            return self
        ids = {name: index for index, name in enumerate(dict.fromkeys(map(plain, self.names)))}
        return Labels(self.table, list(ids), np.array([ids[plain(name)] for name in self.names])[self.codes])


def plain(name: str) -> str:
    """A whole number without a plus or decimals. A code, such as 007, and any other label stay as they are."""
    whole = _WHOLE.fullmatch(name)
    return str(int(whole[1])) if whole and not _PADDED.fullmatch(name) else name


def is_fraction(name: str) -> bool:
    return bool(_FRACTION.fullmatch(name)) and not _WHOLE.fullmatch(name)


def number_in(name: str) -> int:
    """For sorting: a label's number, or -1."""
    return int(name) if name.isdecimal() and _WHOLE.fullmatch(name) else -1


def is_unlabelled(table: Table, column: str) -> bool:
    """Hub data sets hide their test labels as -1."""
    return isinstance(table.rows.features[column], ClassLabel) and all(value == -1 for value in table.values(column))


def read_labels(table: Table, column: str) -> Labels:
    feature = table.rows.features[column]
    names: dict[str, int] = {}
    codes = np.empty(len(table.rows), dtype=np.int64)
    for index, value in enumerate(table.values(column)):
        try:
            codes[index] = names.setdefault(class_name(value, feature), len(names))
        except DropAutError as error:
            raise DropAutError(f"{table.where(index)}: {error}") from None
    return Labels(table, list(names), codes)


def classes_of(labels: Labels, column: str) -> list[str]:
    """The training data's classes: in the data set's own order if it has one, else by number or by alphabet."""
    feature = labels.table.rows.features[column]
    labels = labels if isinstance(feature, ClassLabel) else labels.merged()
    names, origin = labels.names, labels.table.origin
    if len(names) < 2:
        raise DropAutError(
            f"{origin}: every row has the label {brief(names[0], 40)!r}. Training needs two classes or more."
        )
    if isinstance(feature, ClassLabel):
        return sorted(names, key=feature.str2int)
    _check_are_classes(labels, column)
    if all(map(_WHOLE.fullmatch, names)):
        return sorted(names, key=int)
    return sorted(names, key=str.casefold)


def class_name(value: Any, feature: Any) -> str:
    if isinstance(feature, ClassLabel) and value is not None and value >= 0:
        return feature.names[value]
    is_missing = value is None or isinstance(feature, ClassLabel) or value != value  # NaN
    text = "" if is_missing else unicodedata.normalize("NFC", str(value)).strip()  # macOS decomposes accents
    if not text:
        raise DropAutError("the label is empty. Fill it in, or delete the row.")
    if isinstance(value, list) or _LIST.fullmatch(text):
        raise DropAutError(
            f"the label {text[:40]} is a list. Give one class, or for multi-label targets --task multi-label."
        )
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise DropAutError(
            f"the label {text!r} looks like a missing value from a spreadsheet. Fill it in, or delete the row."
        )
    return text.lower() if text.lower() in ("true", "false") else text  # JSON, Python and spreadsheets differ in case


def _check_are_classes(labels: Labels, column: str) -> None:
    names, spellings = labels.names, dict[str, str]()
    for name in names:
        spelling = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()) or name
        spelling = spelling.lstrip("0") or "0" if spelling.isdigit() else spelling
        if (other := spellings.setdefault(spelling, name)) != name:
            raise DropAutError(
                f"{labels.first_row(name)}: "
                f"the labels {brief(name, 40)!r} and {brief(other, 40)!r} differ only in case, spacing, "
                "character width, leading zeros or a full stop. Use one."
            )
    words = [name for name in names if not (_WHOLE.fullmatch(name) or is_fraction(name))]
    if 0 < len(words) < len(names) and all(map(_PLACEHOLDER.fullmatch, words)):
        raise DropAutError(
            f"{labels.first_row(words[0])}: among numbers, the label {words[0]!r} looks like a missing value. "
            "Fill it in, delete the row, or give that class a number."
        )
    for name, count in zip(names, np.bincount(labels.codes), strict=True):
        if _PLACEHOLDER.fullmatch(name) and name[0] != "#" and count < 0.05 * len(labels.codes):
            warnings.warn(
                f"{labels.first_row(name)}: the rare label {name!r} is taken for a class, not a gap.", stacklevel=2
            )
    seen = {name.casefold(): name for name in names}
    for name in names:
        parts = _SEPARATORS.split(name.casefold())
        if len(parts) > 1 and not is_fraction(name) and all(part in seen for part in parts):
            raise DropAutError(
                f"{labels.first_row(name)}: the label {brief(name, 40)!r} joins several classes. "
                "Give each row one class, or use --task multi-label."
            )
    if column.casefold() in seen and not labels.table.is_numbered:
        raise DropAutError(
            f"{labels.first_row(seen[column.casefold()])}: the label is the same as its column's name, {column!r}. "
            "The file needs exactly one header row, at the top, or else --header no."
        )
    if len(names) > max(_MANY_CLASSES, len(labels.codes) / 2):
        raise DropAutError(
            f"{labels.table.origin}: column {column!r} has {len(names):,} different values in {len(labels.codes):,} "
            "rows. Name a column of classes with --label_column, or use --task regression or causal-lm."
        )
