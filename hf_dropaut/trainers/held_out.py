"""A trainer's held-out examples: where they come from, and batches of them as its training batches are made."""

import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from ..errors import DropAutError

SHARE, MOST_ROWS = 0.05, 1024  # of the training set that is set aside; and of a stream that is kept in memory
STREAM_BATCHES = 16  # set aside from a stream


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of one object, for a while."""
    before = vars(owner).get(name, ...)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is ... else setattr(owner, name, before)


def is_indexable(dataset: Any) -> bool:
    is_sequence = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return is_sequence and not isinstance(dataset, Mapping | IterableDataset | str)


def checked(trainer: Any, held_out: Any) -> Any:
    """`held_out`, or else the trainer's `eval_dataset`, which may be None."""
    name, dataset = ("eval_dataset", trainer.eval_dataset) if held_out is None else ("held_out", held_out)
    dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    if isinstance(dataset, Mapping) and len(dataset) > 1 and not isinstance(trainer.train_dataset, Mapping):
        raise DropAutError(
            f"{name} holds several data sets: {', '.join(dataset)}. Pass one as held_out=, not the test set."
        )
    for part in _parts(dataset):
        if isinstance(part, str) or not (len(part) if is_indexable(part) else isinstance(part, Iterable)):
            raise DropAutError(f"{name} must be a data set in the form of the training set, with one example or more.")
    if dataset is not None and dataset is trainer.train_dataset:
        raise DropAutError(f"{name} is the training set, which cannot show overfitting. Pass unseen data as held_out=.")
    return dataset


def carve(dataset: Any, batch_size: int, seed: int) -> tuple[Any, Any]:
    """What is left to train on, and a seeded slice: 5% or two batches, whichever is more, but at most a third."""
    if isinstance(dataset, Mapping):
        halves = {name: carve(part, batch_size, seed) for name, part in dataset.items()}
        cls: Any = type(dataset)
        return cls({name: pair[0] for name, pair in halves.items()}), cls(
            {name: pair[1] for name, pair in halves.items()}
        )
    if not is_indexable(dataset):
        size = min(STREAM_BATCHES * batch_size, MOST_ROWS)
        rest = dataset.skip(size) if hasattr(dataset, "skip") else _Rest(dataset, size)
        if next(iter(rest), None) is None:
            raise DropAutError(f"The training stream is too short to set {size} examples aside. Pass held_out=.")
        return rest, in_memory(dataset, size)
    size = min(max(round(SHARE * len(dataset)), 2 * batch_size), max(MOST_ROWS, batch_size), len(dataset) // 3)
    if not size:
        raise DropAutError("The training set is too small to set examples aside. Pass held_out=.")
    order = np.random.default_rng(seed).permutation(len(dataset))
    take = dataset.select if hasattr(dataset, "select") else lambda rows: Subset(dataset, rows)
    return take(sorted(order[size:].tolist())), take(sorted(order[:size].tolist()))


class _Rest(IterableDataset[Any]):
    def __init__(self, stream: Iterable[Any], skipped: int) -> None:
        self.stream, self.skipped = stream, skipped

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.stream, self.skipped, None)


def in_memory(dataset: Any, size: int = MOST_ROWS) -> Any:
    """The start of a stream, as a data set of the same library."""
    if is_indexable(dataset):
        return dataset
    rows, library = list(itertools.islice(dataset, size)), sys.modules.get("datasets")
    return library.Dataset.from_list(rows) if library and isinstance(dataset, library.IterableDataset) else rows


class _Captured(Exception):
    pass


def prepared(trainer: Any, dataset: Any) -> Any:
    """As the trainer would evaluate it. TRL and sentence-transformers tokenise, pack or add prompts first.

    Their one public way to that is `evaluate`, so it is stopped where it asks for a loader of the result.
    """
    if {"trl", "sentence_transformers"}.isdisjoint(cls.__module__.partition(".")[0] for cls in type(trainer).__mro__):
        return dataset

    def capture(result: Any = None) -> None:
        raise _Captured(result)

    try:
        with replaced(trainer, "get_eval_dataloader", capture):
            trainer.evaluate(dataset)
    except _Captured as captured:
        return captured.args[0]
    return dataset


class HeldOutBatches:
    """Whole batches of the training size, from the trainer's own collator. Each is decided by its number alone."""

    def __init__(self, trainer: Any, dataset: Any) -> None:
        loaders = [trainer.get_test_dataloader(in_memory(part)) for part in _parts(dataset)]  # without unused columns
        self.sources = [(loader.dataset, loader.collate_fn) for loader in loaders]
        self.size, self.seed = trainer.state.train_batch_size, trainer.args.seed
        if is_indexable(trainer.train_dataset):
            self.size = min(self.size, len(trainer.train_dataset))
        self.rows = sum(len(rows) for rows, _ in self.sources)
        if min(len(rows) for rows, _ in self.sources) < self.size:
            warnings.warn(
                f"The held-out set is smaller than one batch of {self.size}. A summed or contrastive loss is then not "
                "comparable with the training loss, and any loss is a poor guide. Hold out more examples.",
                stacklevel=2,
            )

    def __getitem__(self, number: int) -> Any:
        turn, source = divmod(number, len(self.sources))
        rows, collate = self.sources[source]
        epoch, position = divmod(turn, max(1, len(rows) // self.size))
        order = np.random.default_rng([self.seed, epoch]).permutation(len(rows))
        return collate([rows[index] for index in order[position * self.size : (position + 1) * self.size].tolist()])


def _parts(dataset: Any) -> list[Any]:
    return [] if dataset is None else list(dataset.values()) if isinstance(dataset, Mapping) else [dataset]
