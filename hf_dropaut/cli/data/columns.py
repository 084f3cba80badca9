"""Which column is the label and which are the inputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from datasets import ClassLabel, Image

from hf_dropaut.errors import DropAutError, first_few

from .cells import as_words
from .files import IMAGE_SUFFIXES, ROW, Table
from .settings import DataSettings

# Each group is tried in turn, and counts only if exactly one of its names is present.
_LABEL_NAMES = (("fine_label",), ("label", "labels"), ("class", "target", "category", "sentiment"))
_TEXT_NAMES = (("text",), ("sentence", "review", "comment", "message", "tweet"))
_PAIR_NAMES = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
)
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Columns:
    label: str  # empty if the task has none
    inputs: tuple[str, ...]  # one image column, or one or two text columns
    is_image: bool
    more_labels: tuple[str, ...] = ()  # if each label has its own column
    are_words: bool = False  # the text is a list of words

    def in_table(self, table: Table) -> "Columns":
        """The same columns as another file spells them."""
        inputs = tuple(find_column(table, name) for name in self.inputs)
        more = tuple(find_column(table, name) for name in self.more_labels)
        return replace(self, label=self.label and find_column(table, self.label), inputs=inputs, more_labels=more)

    def text_of(self, cell: Any) -> str:
        """An input cell as text. A missing text is an empty one."""
        if self.are_words:
            return " ".join(as_words(cell))
        return "" if cell is None else str(cell).strip()


def infer_columns(table: Table, settings: DataSettings, *, labelled: bool = True) -> Columns:
    """The columns that the flags name, and the others where only one reading is possible."""
    given = (settings.label_column, settings.image_column, settings.text_column, settings.text_pair_column)
    label, image, text, pair = (name and find_column(table, name) for name in given)
    free = [name for name in column_names(table) if name not in (label, image, text, pair)]
    sample = sample_of(table)
    label = (label or _one(table, "label", _label_candidates(table, free, sample))) if labelled else ""
    free = [
        name
        for name in free
        if name != label and (labelled or name not in _named(free, _LABEL_NAMES) or len(free) == 1)
    ]
    images = [name for name in free if isinstance(table.rows.features[name], Image) or _are_paths(sample[name])]
    if image or (images and not text and not pair):
        return Columns(label, (image or _one(table, "image", images),), is_image=True)
    by_key = {_key(name): name for name in free}
    pairs = [(by_key[a], by_key[b]) for a, b in _PAIR_NAMES if a in by_key and b in by_key]
    if len(pairs) == 1 and not text and not pair:
        return Columns(label, pairs[0], is_image=False)
    text = text or _one(table, "text", _named(free, _TEXT_NAMES) or [name for name in free if _are_words(sample[name])])
    if all(value is None or not str(value).strip() for value in table.values(text)):
        raise DropAutError(f"{table.origin}: column {text!r} is empty in every row. Name another with --text_column.")
    return Columns(label, (text, pair) if pair else (text,), is_image=False)


def _key(name: str) -> str:
    return "_".join(name.casefold().split())


def column_names(table: Table) -> list[str]:
    return [name for name in table.rows.column_names if name != ROW]


def listed(names: Sequence[str]) -> str:
    return first_few([repr(name[:40]) for name in names], 10)


def find_column(table: Table, wanted: str) -> str:
    names = column_names(table)
    matches = [wanted] if wanted in names else [name for name in names if _key(name) == _key(wanted)]
    if len(matches) != 1:
        raise DropAutError(f"{table.origin} has no column {wanted!r}. Its columns are {listed(names)}.")
    return matches[0]


def _one(table: Table, kind: str, candidates: Sequence[str]) -> str:
    if len(candidates) != 1:
        raise DropAutError(
            f"{table.origin}: cannot tell which of {listed(candidates or column_names(table))} is the {kind} column. "
            f"Name it with --{kind}_column, and check that the first row is the header."
        )
    return candidates[0]


def sample_of(table: Table) -> dict[str, list[Any]]:
    """Rows from all over the table, which may be sorted by class."""
    if not len(table.rows):
        raise DropAutError(f"{table.origin} has no data rows.")
    spread = range(0, len(table.rows), max(1, len(table.rows) // _SAMPLE_ROWS))
    return table.rows.with_format("arrow")[list(spread)].to_pydict()


def _named(free: Sequence[str], groups: Sequence[Sequence[str]]) -> list[str]:
    return next(filter(None, ([name for name in free if _key(name) in group] for group in groups)), [])


def _label_candidates(table: Table, free: Sequence[str], sample: dict[str, list[Any]]) -> list[str]:
    def repeats(values: list[Any]) -> bool:
        return 1 < len(set(map(str, values))) <= len(values) / 2

    return (
        _named(free, _LABEL_NAMES)
        or [name for name in free if isinstance(table.rows.features[name], ClassLabel)]
        or ([name for name in free if repeats(sample[name])] if len(free) > 1 else list(free))
        or _named(free, [("score", "rating", "value", "tags")])
    )


def _are_paths(values: list[Any]) -> bool:
    filled = [value for value in values if value]
    return bool(filled) and all(isinstance(v, str) and v.strip().lower().endswith(IMAGE_SUFFIXES) for v in filled)


def _are_words(values: list[Any]) -> bool:
    return any(isinstance(value, str) and value.strip() and not _NUMBER.fullmatch(value.strip()) for value in values)
