"""Setting rows of a training set aside, so that neither they nor their copies are trained on."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..batches import seeded
from ..errors import DropAutError
from .rows import is_in_memory, is_indexable, is_of_datasets, key_of, keys_of, select

MOST_ROWS = 1024
WINDOW = 8192  # rows at the start of a stream, from which those to set aside are drawn
_SAMPLE = 2048  # rows of a data set that loads them one by one, in which copies are counted


@dataclass(frozen=True)
class SetAside:
    """What is left to train on, and the rows that were set aside. Those are None if every row has many copies."""

    rest: Any
    held_out: Any


def set_aside(dataset: Any, batch_size: int, seed: int, share: float) -> SetAside:
    """A seeded slice: `share` or two batches, whichever is more, but at most a third."""
    with seeded(seed):  # reading a row may augment it
        if isinstance(dataset, Mapping):
            parts = {name: set_aside(part, batch_size, seed, share) for name, part in dataset.items()}
            held_out = {name: part.held_out for name, part in parts.items() if part.held_out is not None}
            rest = {name: part.rest for name, part in parts.items()}
            kind: Any = type(dataset)
            return SetAside(kind(rest), kind(held_out) if held_out else None)
        if is_indexable(dataset):
            return _from_table(dataset, batch_size, seed, share)
        return _from_stream(dataset, batch_size, seed, share)


def check_loader_reads(loader: DataLoader[Any], rest: Any) -> None:
    """Refuse a loader of the user's that may not read the rows that were left for it."""
    source: Any = loader
    while source is not rest and hasattr(source, "dataset"):
        source = source.dataset
    if source is rest:
        return
    if is_of_datasets(source) and is_of_datasets(rest) and len(source) == len(rest):  # without its unused columns
        shared = [name for name in source.column_names if name in rest.column_names]
        if shared and keys_of(source.select_columns(shared)) == keys_of(rest.select_columns(shared)):
            return
    raise DropAutError(
        "This trainer has its own loader, so no rows of the training set can be set aside. "
        "Give the trainer an eval_dataset, or pass held_out=."
    )


def _chosen(keys: Sequence[bytes], rows: int, batch_size: int, share: float) -> list[int]:
    """Places in `keys`, which are in random order, of distinct rows. With their copies they make up the share."""
    wanted = min(max(round(share * rows), 2 * batch_size), max(MOST_ROWS, batch_size), rows // 3)
    if not wanted:
        raise DropAutError("The training set is too small to set examples aside. Pass held_out=.")
    copies = Counter(keys)
    room = len(keys) // 3 if len(keys) == rows else len(keys) // 2
    places: list[int] = []
    removed = 0
    for place, key in enumerate(keys):
        if removed >= wanted and len(places) >= min(wanted, 2 * batch_size):
            break
        count = copies.pop(key, 0)
        if 0 < count <= min(wanted, room - removed):
            places.append(place)
            removed += count
    return places


def _from_table(dataset: Any, batch_size: int, seed: int, share: float) -> SetAside:
    """Other rows take the places of those that go, so that a sampler of the user's still fits."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(dataset))
    if is_in_memory(dataset):
        in_order = keys_of(dataset)
        keys = [in_order[position] for position in order]
    else:
        keys = keys_of(dataset, order[:_SAMPLE].tolist())
    places = _chosen(keys, len(dataset), batch_size, share)
    if not places:
        return SetAside(dataset, None)
    withheld = frozenset(keys[place] for place in places)
    gone = order[[place for place, key in enumerate(keys) if key in withheld]]
    positions = np.arange(len(dataset))
    positions[gone] = rng.choice(np.delete(positions, gone), len(gone), replace=2 * len(gone) > len(dataset))
    rest = select(dataset, positions.tolist(), withheld if len(keys) < len(dataset) else ())
    return SetAside(rest, select(dataset, sorted(order[places].tolist())))


def _from_stream(stream: Any, batch_size: int, seed: int, share: float) -> SetAside:
    """Rows are withheld by their content, which holds however the stream is shuffled, repeated or sharded."""
    keys = list(map(key_of, itertools.islice(stream, WINDOW)))
    keys = [keys[position] for position in np.random.default_rng(seed).permutation(len(keys))]
    wanted = {keys[place] for place in _chosen(keys, len(keys), batch_size, share)}
    # A row that is augmented, or made up, has another key on a second reading. It could not be kept out.
    rows = {key: row for row in itertools.islice(stream, WINDOW) if (key := key_of(row)) in wanted}
    if not rows or len(rows) < min(batch_size, len(wanted)):
        return SetAside(stream, None)
    if is_of_datasets(stream, "IterableDataset"):
        return SetAside(stream.filter(partial(_is_left, frozenset(rows))), table_of(stream, rows.values()))
    return SetAside(_Rest(stream, frozenset(rows)), list(rows.values()))


def table_of(stream: Iterable[Any], rows: Iterable[Any]) -> Any:
    """Rows of a stream, as a data set of the same library."""
    if not is_of_datasets(stream, "IterableDataset"):
        return list(rows)
    from datasets import Dataset

    rows = list(rows)
    has_tensors = any(isinstance(value, torch.Tensor) for row in rows[:1] for value in row.values())
    return Dataset.from_list(rows).with_format("torch" if has_tensors else None)


def _is_left(withheld: Collection[bytes], row: object) -> bool:
    return key_of(row) not in withheld


class _Rest(IterableDataset[Any]):
    """A stream without some rows, and with its attributes."""

    def __init__(self, stream: Iterable[Any], withheld: Collection[bytes]) -> None:
        self._stream = stream
        self._withheld = withheld

    def __iter__(self) -> Iterator[Any]:
        return filter(partial(_is_left, self._withheld), self._stream)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_stream" not in vars(self):
            raise AttributeError(name)
        return getattr(self._stream, name)
