"""Telling data sets apart by their rows: a test set from the training set, and today's data from a stored run's."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import DropAutError
from ..trainers.rows import is_indexable, is_of_datasets, key_of, keys_of

STREAM_ROWS = 2000  # a stream may have no end, so it is known by its first rows
_SHARED = 0.8  # sets from one source share a few rows by chance, but not this many


def checksum_of_rows(dataset: object) -> str:
    """Of every column of every row, in order."""
    digest = hashlib.sha256()
    for row in _rows(dataset):
        digest.update(key_of(sorted(row.items()) if isinstance(row, Mapping) else [row]))
    return digest.hexdigest()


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
    smaller, larger = sorted((_input_keys(first), _input_keys(second)), key=len)
    if sorted(smaller) == sorted(larger):
        return True
    # Where few rows are possible, every set repeats them, and that is no leak.
    known = set(larger)
    is_varied = len(set(smaller)) > _SHARED * len(smaller) and len(known) > len(larger) / 4
    return is_varied and sum(key in known for key in smaller) > _SHARED * len(smaller)


def _input_keys(dataset: object) -> list[bytes]:
    return keys_of(dataset) if is_indexable(dataset) else [key_of(row) for row in _rows(dataset)]


def _rows(dataset: Any) -> Iterator[Any]:
    if is_of_datasets(dataset):  # as they are stored: no image is decoded, and none is augmented
        for table in dataset.with_format("arrow").iter(256):
            yield from table.to_pylist()
    elif is_indexable(dataset):
        yield from (dataset[index] for index in range(len(dataset)))
    else:
        yield from itertools.islice(dataset, STREAM_ROWS)
