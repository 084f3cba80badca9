"""Labels, as words or numbers, turned into class ids."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import ClassLabel

from hf_dropaut.errors import DropAutError, brief

from .files import Table
from .records import ROW

_WHOLE = re.compile(r"([-+]?\d{1,100})(?:[.,]0{1,2})?")
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+)", re.IGNORECASE)
_LIST = re.compile(r"\[.*\]")
_SEPARATORS = re.compile(r"\s*[,;|]\s*")
_PLACEHOLDER = re.compile(r"[-+]?inf(inity)?|nan|n/?a|null|none|[-?]|#.+", re.IGNORECASE)  # "#N/A" is a spreadsheet's
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|N/D|N/B|[A-Z/0]+[!?]|¡.+!)|Err:\d+")
_PADDED = re.compile(r"0\d+")
_NO_LABEL = re.compile(r"-(1|99+|100)")  # by which data sets mark rows without a label
_MANY_CLASSES = 20
_RARE = 0.05  # as a share of the rows


@dataclass(frozen=True)
class Labels:
    """The distinct labels of a table, as typed and in order of appearance, and each row's index among them."""

    table: Table
    names: list[str]
    codes: np.ndarray

    def first_row(self, name: str) -> str:
        return self.table.where(int(np.argmax(self.codes == self.names.index(name))))

    def is_rare(self, name: str) -> bool:
        return bool(np.mean(self.codes == self.names.index(name)) < _RARE)

    def marker(self) -> str | None:
        """A label, such as -1, that may mean "no label". In -1 and 1, or on a scale from -1 to 1, it does not."""
        negative = [name for name in self.names if name.startswith("-")]
        if len(self.names) < 3 or len(negative) != 1 or not _NO_LABEL.fullmatch(negative[0]):
            return None
        is_scale = set(self.names) == {"-1", "0", "1"} and not self.is_rare(negative[0])
        return None if is_scale else negative[0]

    def ids(self, classes: list[str]) -> np.ndarray:
        """Each row's position in `classes`."""
        known = {name.casefold(): index for index, name in enumerate(classes)} | {n: i for i, n in enumerate(classes)}
        ids = []
        for name in self.names:
            spelling = next((form for form in (name, plain(name), name.casefold()) if form in known), None)
            if spelling is None:
                raise unknown_label(name, self.first_row(name))
            ids.append(known[spelling])
        return np.array(ids)[self.codes]

    def merged(self) -> "Labels":
        spelled = spellings(self.names)
        ids = {name: index for index, name in enumerate(dict.fromkeys(spelled.values()))}
        return Labels(self.table, list(ids), np.array([ids[spelled[name]] for name in self.names])[self.codes])


def unknown_label(name: str, place: str) -> DropAutError:
    return DropAutError(
        f"{place}: the label {brief(name, 40)!r} never occurs in the training data. "
        "Correct it, or add training examples of it."
    )


def check_several(names: Collection[str], table: Table, column: str) -> None:
    if len(names) < 2:
        found = f"only the label {brief(min(names), 40)!r}" if names else "no labels"
        raise DropAutError(f"{table.origin}: column {column!r} has {found}. Training needs two classes or more.")


def spellings(names: Collection[str]) -> dict[str, str]:
    """Each label's class. Programs write the class id 1 as 1.0, while codes such as 250.0 and 250.00 differ."""
    numbers = Counter(map(plain, names))
    twice = [name for name, count in numbers.items() if count > 1]
    are_codes = any(map(is_fraction, names)) or any(abs(int(name)) > max(10, len(numbers)) for name in twice)
    return {name: name if are_codes else plain(name) for name in names}


def plain(name: str) -> str:
    """A whole number without a plus or decimals. A code, such as 007, and any other label stay as they are."""
    whole = _WHOLE.fullmatch(name)
    return str(int(whole[1])) if whole and not _PADDED.fullmatch(name) else name


def is_fraction(name: str) -> bool:
    return bool(_FRACTION.fullmatch(name)) and not _WHOLE.fullmatch(name)


def number_in(name: str) -> int:
    """For sorting: a label's number, or -1."""
    return int(name) if name.isdecimal() and _WHOLE.fullmatch(name) else -1


def labelled_rows(table: Table, column: str) -> Table | None:
    """Without the rows of class -1, by which data sets withhold a label. None if those are all."""
    if not isinstance(table.rows.features.get(column), ClassLabel):
        return table
    kept = np.flatnonzero([value != -1 for value in table.values(column)])
    if len(kept) in (0, len(table.rows)):
        return table if len(kept) else None
    warnings.warn(f"{table.origin}: {len(table.rows) - len(kept):,} rows of class -1 are left out.", stacklevel=2)
    return replace(table, rows=table.rows.add_column(ROW, np.arange(1, len(table.rows) + 1)).select(kept))


def read_labels(table: Table, column: str) -> Labels:
    feature = table.rows.features[column]
    names: dict[str, int] = {}
    codes = np.empty(len(table.rows), dtype=np.int64)
    for index, value in enumerate(table.values(column)):
        with table.blaming(index):
            codes[index] = names.setdefault(class_name(value, feature), len(names))
    return Labels(table, list(names), codes)


def classes_of(labels: Labels, column: str) -> list[str]:
    """The training data's classes: in the data set's own order if it has one, else by number or by alphabet."""
    feature = labels.table.rows.features[column]
    labels = labels if isinstance(feature, ClassLabel) else labels.merged()
    names = labels.names
    check_several(names, labels.table, column)
    if isinstance(feature, ClassLabel):
        return sorted(names, key=feature.str2int)
    _check_are_classes(labels, column)
    if all(map(_WHOLE.fullmatch, names)):
        return sorted(names, key=lambda name: (int(plain(name)), name))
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
    for name, problem in _slips(labels.names, None if labels.table.is_numbered else column):
        raise DropAutError(f"{labels.first_row(name)}: the label {brief(name, 40)!r} {problem}")
    if len(labels.names) > max(_MANY_CLASSES, len(labels.codes) / 2):
        raise DropAutError(
            f"{labels.table.origin}: column {column!r} has {len(labels.names):,} different values in "
            f"{len(labels.codes):,} rows. Name another with --label_column, or use --task regression or causal-lm."
        )
    gaps = (name for name in labels.names if _PLACEHOLDER.fullmatch(name) and name[0] != "#" and labels.is_rare(name))
    for name in filter(None, (*gaps, labels.marker())):
        warnings.warn(
            f"{labels.first_row(name)}: the label {name!r} is taken for a class. "
            "If it marks rows without a label, delete those rows.",
            stacklevel=2,
        )


def _slips(names: list[str], header: str | None) -> Iterator[tuple[str, str]]:
    """The labels that are unlikely to be classes, each with what is wrong with it."""
    first_spelled: dict[str, str] = {}
    folded = {name.casefold() for name in names}
    words = [name for name in names if not (_WHOLE.fullmatch(name) or is_fraction(name))]
    if 0 < len(words) < len(names) and all(map(_PLACEHOLDER.fullmatch, words)):
        yield words[0], "looks like a missing value among numbers. Fill it in, delete the row, or give it a number."
    for name in names:
        spelling = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()) or name
        other = first_spelled.setdefault(re.sub(r"^0+(?=\d+$)", "", spelling), name)
        if other != name:
            yield name, f"and {other[:40]!r} differ only in case, spacing, leading zeros or a full stop. Use one."
        parts = _SEPARATORS.split(name.casefold())
        if len(parts) > 1 and not is_fraction(name) and folded.issuperset(parts):
            yield name, "joins several classes. Give each row one class, or use --task multi-label."
        if header and name.casefold() == header.casefold():
            yield name, "is its column's name. Delete any repeated header row. If there is no header, pass --header no."
