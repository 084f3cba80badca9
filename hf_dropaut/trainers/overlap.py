"""Held-out rows that are also training rows."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..batches import LABEL_KEYS, seeded, split_labels
from ..errors import DropAutError
from .rows import is_in_memory, is_indexable, is_of_datasets, is_same_data, key_of, keys_of, select

MOST_IN_MEMORY = 100_000  # rows that are read of one data set
MOST_LOADED = 2048  # of one that loads or streams its rows
_LEAST_FOUND = 5  # copies in a sample of the training set, from which their share is estimated


def without_training_rows(held_out: Any, trained: Iterable[Any], name: str) -> tuple[Any, int]:
    """The held-out set without the rows that are found in a training set, and their number.

    A row is its inputs and its label. Public splits share a few rows. A set that is mostly training rows was taken
    from there, and is refused.
    """
    with seeded(0):
        positions, keys = _sample(held_out)
        copies: set[int] = set()
        for train in trained:
            if is_same_data(held_out, train):
                raise DropAutError(
                    f"{name} is the training set, which cannot show overfitting. Pass unseen data as held_out=."
                )
            train_keys = _sample(train)[1] if keys else []
            known = set(train_keys)
            found = [position for position, key in zip(positions, keys, strict=True) if key in known]
            share_read = len(train_keys) / len(train) if is_indexable(train) and found else 1.0
            is_sure = share_read == 1 or len(found) >= _LEAST_FOUND
            if is_sure and 2 * len(found) > share_read * len(keys):
                raise DropAutError(
                    f"Most rows of {name} are also in the training set, so they are not held out. "
                    "Pass unseen data as held_out=, or take those rows out of the training set."
                )
            copies.update(found)
    if not copies or not is_indexable(held_out):
        return held_out, 0
    return select(held_out, [position for position in range(len(held_out)) if position not in copies]), len(copies)


def _sample(dataset: Any) -> tuple[list[int], list[bytes]]:
    """The positions and keys of some rows. Only a stream of `datasets` is sure to start again after it is read."""
    if not is_indexable(dataset):
        rows = itertools.islice(dataset, MOST_LOADED) if is_of_datasets(dataset, "IterableDataset") else ()
        keys = list(map(_labelled_key, rows))
        return list(range(len(keys))), keys
    count = min(len(dataset), MOST_IN_MEMORY if is_in_memory(dataset) else MOST_LOADED)
    positions = sorted(np.random.default_rng(len(dataset)).choice(len(dataset), count, replace=False).tolist())
    if not is_of_datasets(dataset):
        return positions, [_labelled_key(dataset[position]) for position in positions]
    table = dataset.select(positions).with_format(None)
    label = next((name for name in LABEL_KEYS if name in table.column_names), None)
    labels = keys_of(table.select_columns(label)) if label else [key_of([None])] * count
    return positions, [first + second for first, second in zip(keys_of(table), labels, strict=True)]


def _labelled_key(row: object) -> bytes:
    return key_of(row) + key_of([split_labels(row)[1]])
