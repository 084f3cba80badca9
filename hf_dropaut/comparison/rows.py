"""Telling data sets apart by their rows: a test set from the training set, and today's data from a stored run's."""

import hashlib
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..errors import DropAutError

STREAM_ROWS = 2000  # a stream may have no end, so it is known by its first rows
_SHARED = 0.8  # sets from one source share a few rows by chance, but not this many
_LABELS = {"label", "labels", "label_ids"}


def row_digests(dataset: object, columns: Collection[str] | None = None) -> np.ndarray:
    """A 64-bit checksum of each row, or of these columns of it. Lists, arrays and tensors of equal values agree."""
    digests = []
    for row in _rows(dataset):
        digest = hashlib.blake2b(digest_size=8)
        _feed(digest, row if columns is None else {name: row.get(name) for name in columns})
        digests.append(int.from_bytes(digest.digest()))
    return np.array(digests, np.uint64)


def check_unseen(test: object, others: Mapping[str, object]) -> None:
    """Refuse a test set that is one of `others`, a copy of it, a part of it, or more of it."""
    for name, other in others.items():
        if isinstance(other, Mapping):
            check_unseen(test, {f"{name}[{key!r}]": value for key, value in other.items()})
        elif other is not None and (other is test or _share_most_rows(test, other)):
            raise DropAutError(
                f"`test` has the rows of {name}. Training and steering learn from those, so the verdict would be "
                "biased. Pass rows that the trainer never sees."
            )


def _share_most_rows(first: object, second: object) -> bool:
    first_row, second_row = (next(_rows(dataset), None) for dataset in (first, second))
    if first_row is None or second_row is None or isinstance(first_row, Mapping) != isinstance(second_row, Mapping):
        return False
    columns = None
    if isinstance(first_row, Mapping) and isinstance(second_row, Mapping):
        columns = first_row.keys() & second_row.keys()
        if columns <= _LABELS:
            return False
    smaller, larger = sorted((row_digests(dataset, columns) for dataset in (first, second)), key=len)
    if np.array_equal(np.sort(smaller), np.sort(larger)):
        return True
    # Where few rows are possible, every set repeats them, and that is no leak.
    is_varied = len(np.unique(smaller)) > _SHARED * len(smaller) and len(np.unique(larger)) > len(larger) / 4
    return is_varied and bool(np.isin(smaller, larger).mean() > _SHARED)


def _rows(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        yield from itertools.islice(dataset, STREAM_ROWS)
    elif hasattr(dataset, "with_format"):  # as they are stored: no image is decoded, and none is augmented
        columns = dataset.format["columns"] if dataset.format["type"] != "custom" else None
        for table in dataset.with_format("arrow", columns=columns).iter(1000):
            yield from table.to_pylist()
    else:
        yield from (dataset[index] for index in range(len(dataset)))


def _feed(digest: "hashlib.blake2b", value: object) -> None:
    if isinstance(value, Mapping):
        for name in sorted(value, key=str):
            digest.update(f"<{name}>".encode())
            _feed(digest, value[name])
    elif (array := _as_numbers(value)) is not None:
        digest.update(str(array.shape).encode())
        digest.update(array.astype(np.float32 if array.dtype.kind == "f" else np.int64).tobytes())
    elif isinstance(value, list | tuple | np.ndarray):
        for item in value:
            digest.update(b",")
            _feed(digest, item)
    elif isinstance(value, bytes):
        digest.update(value)
    elif hasattr(value, "__dict__"):
        _feed(digest, vars(value))
    else:
        digest.update(ascii(value).encode())


def _as_numbers(value: object) -> np.ndarray | None:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", torch.float32 if value.is_floating_point() else torch.int64).numpy()
    is_flat = isinstance(value, list) and not any(
        isinstance(item, str | bytes | Mapping | Tensor) for item in value[:1]
    )
    if not (is_flat or isinstance(value, int | float) or hasattr(value, "__array_interface__")):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # rows of several lengths
        return None
    return array if array.dtype.kind in "biuf" else None
