"""What was read: printed before training, and kept for the model card."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from hf_dropaut.errors import brief, first_few

from .batching import Examples
from .columns import listed
from .copies import mark_of
from .formats import TABLE_SUFFIXES
from .image_folders import images_in
from .records import format_of
from .splits import Split, Splits

SUSPICIOUS = 0.05  # the share of empty texts, or of held-out rows that are also in train, that gives a warning


def describe_reading(splits: Splits, examples: Mapping[str, Examples], limit: int | None) -> Iterator[str]:
    parts, columns = splits.parts(), splits.train.columns
    tables = {part.table.origin: part.table for part in parts.values()}.values()
    yield "Read " + "; ".join(f"{brief(table.origin)}: {len(table.rows):,} rows" for table in tables)
    if ignored := list(dict.fromkeys(name for table in tables for name in table.ignored)):
        ignored.sort(key=lambda name: not _could_be_data(name))
        names = first_few(ignored, 5)
        yield f"Ignored {names}"
        if _could_be_data(ignored[0]):
            warnings.warn(
                f"Not read: {names}. To be read, a split needs labels and the name train, val or test.", stacklevel=2
            )
    if splits.train.table.is_numbered:
        yield "The file has no header, so its columns are numbered from 0. See --header."
    yield "Rows: " + "; ".join(f"{name} {rows_of(splits, name)}" for name in parts)
    if splits.classes:
        sizes = zip(splits.classes, _class_counts(splits), strict=False)
        counts = [f"{brief(name, 40)!r} {count:,}" for name, count in sizes]
        yield f"Classes in train: {first_few(counts, 20)}"
    if not columns.is_image:
        cut = ", ".join(f"{getattr(examples[name], 'cut', 0):,} in {name}" for name in parts)
        yield f"Rows cut at the limit of {limit} tokens: {cut}"
    yield from _overlaps(parts)


def describe_columns(split: Split) -> str:
    columns = split.columns
    inputs = (*columns.inputs, *columns.extras)
    labels = [name for name in (columns.label, *columns.more_labels) if name]
    unused = [name for name in split.table.names if name not in (*inputs, *labels)]
    groups = {"input": inputs, "label": labels, "unused": unused}
    return "Columns: " + "; ".join(f"{role} {listed(names)}" for role, names in groups.items() if names)


def rows_of(splits: Splits, name: str) -> str:
    """Exactly which rows a split is, with no local path."""
    part = splits.parts()[name]
    table = part.table
    origin = Path(table.origin).resolve().name if Path(table.origin).exists() else table.origin
    source = f"{len(table.rows):,} rows of {f'the {table.split} split' if table.split else origin}"
    if name != "train" and table is splits.train.table:
        return f"{len(part):,} set aside at random from the {source}"
    return f"all {source}" if len(part) == len(table.rows) else f"{len(part):,} of the {source}"


def _could_be_data(name: str) -> bool:
    path = Path(name)
    is_table = format_of(path) in (*TABLE_SUFFIXES, ".xls") and format_of(path) != ".txt"
    return is_table or "train" in path.stem or "test" in path.stem or (path.is_dir() and any(images_in(path)))


def _class_counts(splits: Splits) -> list[int]:
    labels = splits.train.labels
    ids = np.concatenate([np.zeros(0, int), *labels]).astype(int) if labels.dtype == object else labels
    return np.bincount(ids, minlength=len(splits.classes)).tolist()


def _overlaps(parts: Mapping[str, Split]) -> Iterator[str]:
    marks = {name: part.marks for name, part in parts.items()}
    nothing = mark_of([""] * len(parts["train"].columns.inputs))
    empty = {name: int((marks[name] == np.uint64(nothing)).sum()) for name in parts}
    if any(empty.values()):
        yield "Empty texts: " + ", ".join(f"{empty[name]:,} in {name}" for name in parts)
    pairs = (("validation", "train"), ("test", "train"), ("test", "validation"))
    shared = {(name, other): int(np.isin(marks[name], marks[other]).sum()) for name, other in pairs}
    yield "Rows shared: " + ", ".join(f"{count:,} of {name} also in {other}" for (name, other), count in shared.items())
    for name, part in parts.items():
        if empty[name] > SUSPICIOUS * len(part):
            warnings.warn(
                f"{empty[name]:,} of the {len(part):,} {name} texts are empty. Check --text_column.", stacklevel=3
            )
    for (name, other), count in shared.items():
        if count > SUSPICIOUS * len(parts[name]):
            warnings.warn(
                f"{count:,} of the {len(parts[name]):,} {name} rows are also {other} rows, so the {name} figures "
                "will be too good. Remove the duplicates.",
                stacklevel=3,
            )
