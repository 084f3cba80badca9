"""Rows of any data set: telling copies apart, and picking some of them."""

import hashlib
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

_MODEL_INPUTS = ("input_ids", "pixel_values", "input_features", "input_values")
_NOT_INPUTS = re.compile(r"(.*_)?(id|idx|index|uid|guid)|labels?(_.*)?|targets?|scores?", re.IGNORECASE)


def is_indexable(dataset: object) -> bool:
    is_sequence = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return is_sequence and not isinstance(dataset, Mapping | IterableDataset | str)


def is_of_datasets(dataset: object, name: str = "Dataset") -> bool:
    """Whether it is of that class of the `datasets` library, which need not be installed."""
    library = sys.modules.get("datasets")
    return library is not None and isinstance(dataset, getattr(library, name))


def is_in_memory(dataset: object) -> bool:
    """Whether its rows can be read without loading or decoding anything."""
    return is_of_datasets(dataset) or isinstance(dataset, list | tuple)


def key_of(row: object) -> bytes:
    """A digest of a row's inputs. Copies share it, whatever their labels or numbers."""
    if isinstance(row, Mapping):
        row = [row[name] for name in _input_columns(list(row))]
    elif isinstance(row, tuple) and len(row) == 2:  # (inputs, label)
        row = row[0]
    digest = hashlib.sha1(usedforsecurity=False)
    for part in _bytes_of(row):
        digest.update(part)
        digest.update(b"\0")
    return digest.digest()


def keys_of(dataset: Any, positions: Sequence[int] | None = None) -> list[bytes]:
    """The keys of some rows, or of all. An Arrow table is read as it is stored, so no image is decoded."""
    if not is_of_datasets(dataset):
        return [key_of(dataset[position]) for position in (range(len(dataset)) if positions is None else positions)]
    table = dataset.with_format("arrow", columns=_input_columns(dataset.column_names))
    keys: list[bytes] = []
    for batch in (table if positions is None else table.select(positions)).iter(256):
        columns = [column.to_numpy(zero_copy_only=False) for column in batch.columns]
        keys += [key_of(list(values)) for values in zip(*columns, strict=True)]
    return keys


def is_same_data(first: Any, second: Any) -> bool:
    """Whether two data sets are one, or have one length and the same rows at a few places."""
    if first is second:
        return True
    if not (is_indexable(first) and is_indexable(second) and len(first) == len(second) > 0):
        return False
    positions = sorted({int(position) for position in np.linspace(0, len(first) - 1, 16)})
    return keys_of(first, positions) == keys_of(second, positions)


def select(dataset: Any, positions: Sequence[int], withheld: Collection[bytes] = ()) -> Any:
    """Those rows, in a data set that a trainer treats as it does the whole one."""
    return dataset.select(positions) if is_of_datasets(dataset) else Selection(dataset, positions, withheld)


class Selection(Dataset[Any]):
    """Some rows of a data set, with its attributes. A row whose key is `withheld` gives way to the next."""

    def __init__(self, source: Any, positions: Sequence[int], withheld: Collection[bytes]) -> None:
        self._source = source
        self._positions = positions
        self._withheld = withheld

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Any:
        row = self._source[self._positions[index]]
        for skipped in range(1, len(self)) if self._withheld else ():
            if key_of(row) not in self._withheld:
                break
            row = self._source[self._positions[(index + skipped) % len(self)]]
        return row

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_source" not in vars(self):  # a loader asks for `__getitems__`
            raise AttributeError(name)
        return getattr(self._source, name)


def _input_columns(names: list[str]) -> list[str]:
    known = [name for name in _MODEL_INPUTS if name in names]
    return known or sorted(name for name in names if not _NOT_INPUTS.fullmatch(name)) or sorted(names)


def _bytes_of(value: object) -> Iterator[bytes]:
    """The same bytes for the same numbers, whether they come as a list, an array, a tensor or an image."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().float().numpy() if value.is_floating_point() else value.cpu().numpy()
    is_numbers = isinstance(value, list | tuple) and set(map(type, value)) <= {int, float}
    if is_numbers or hasattr(value, "__array_interface__"):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield value.astype(np.float32 if value.dtype.kind == "f" else np.int64).tobytes()
    elif isinstance(value, np.ndarray):
        yield from _bytes_of(value.tolist())
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, Mapping):  # an image or a sound is stored as its bytes and the name of its file
        yield from _bytes_of(value.get("bytes") or list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _bytes_of(item)
    elif is_dataclass(value):
        yield from _bytes_of(vars(value))
    else:
        yield repr(value).encode(errors="backslashreplace")
