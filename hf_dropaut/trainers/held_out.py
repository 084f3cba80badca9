"""A trainer's held-out examples: which they are, and batches of them as its training batches are made."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import Trainer

from ..batches import forked_rng, seeded
from ..errors import DropAutError
from .attributes import replaced
from .overlap import without_training_rows
from .rows import is_indexable, select
from .set_aside import MOST_ROWS, table_of

MOST_BATCHED_ROWS = 4096  # of a held-out set, unless that is under 32 batches

Batch = dict[str, Any]


def choose_held_out(trainer: Trainer, held_out: Any) -> tuple[Any, int]:
    """`held_out`, or else the trainer's `eval_dataset`, or None. Also how many training rows were taken out of it."""
    name = "eval_dataset" if held_out is None else "held_out"
    dataset = trainer.eval_dataset if held_out is None else held_out
    if dataset is None:
        return None, 0
    if isinstance(dataset, DataLoader):
        dataset = dataset.dataset
    parts = _named_parts(dataset)
    if not parts or not all(map(_has_examples, parts.values())):
        raise DropAutError(f"{name} must be a data set in the form of the training set, with one example or more.")
    has_named_sets = isinstance(dataset, Mapping) and isinstance(trainer.train_dataset, Mapping)
    named_sets: Any = type(trainer.train_dataset)
    if held_out is not None and has_named_sets:
        parts = dict(_as_evaluated(trainer, named_sets(parts)))
    elif held_out is not None:
        parts = {key: _as_evaluated(trainer, part) for key, part in parts.items()}

    unseen = {}
    copies = 0
    refusals = []
    for key, part in parts.items():
        try:
            unseen[key], found = without_training_rows(part, _named_parts(trainer.train_dataset).values(), name)
            copies += found
        except DropAutError as refusal:  # one of several may be there to watch the training score
            refusals.append(refusal)
    if not unseen:
        raise refusals[0]
    if has_named_sets:
        return named_sets(unseen), copies
    if len(unseen) > 1:
        raise DropAutError(
            f"{name} holds several data sets: {', '.join(unseen)}. Pass one as held_out=, not the test set."
        )
    return next(iter(unseen.values())), copies


class _Captured(Exception):
    pass


def _as_evaluated(trainer: Trainer, dataset: Any) -> Any:
    """The data set as the trainer would evaluate it. TRL and sentence-transformers tokenise, pack or name it first.

    TRL's one public way to that is `evaluate`, so it is stopped where it asks for a loader of the result.
    """
    if hasattr(trainer, "preprocess_dataset"):
        return trainer.preprocess_dataset(dataset, dataset_name="eval")
    if not any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        return dataset

    def capture(result: object = None) -> None:
        raise _Captured(result)

    try:
        with replaced(trainer, "get_eval_dataloader", capture), forked_rng(torch.device("cpu")):
            trainer.evaluate(dataset)
    except _Captured as captured:
        return captured.args[0]
    return dataset


class HeldOutBatches:
    """Whole batches of the training size, from the trainer's own sampler and collator.

    So they are grouped by length, free of duplicates or shared between devices as the training batches are.
    Each is decided by its number alone. Iterating gives every row: the whole batches, and then the short ones.
    """

    def __init__(self, trainer: Trainer, dataset: Any) -> None:
        args = trainer.args
        size = trainer.state.train_batch_size
        if is_indexable(trainer.train_dataset):
            size = min(size, len(trainer.train_dataset))
        self.rows = 0
        self._batches: list[tuple[DataLoader[Any], list[int]]] = []
        self._short: list[tuple[DataLoader[Any], list[int]]] = []
        rng = np.random.default_rng(args.seed)
        per_device = max(1, size // max(1, args.n_gpu))
        with (
            replaced(args, "per_device_eval_batch_size", per_device),
            replaced(args, "dataloader_drop_last", False),
            seeded(args.seed),
        ):
            for part in _named_parts(dataset).values():
                rows = part if is_indexable(part) else table_of(part, itertools.islice(part, MOST_ROWS))
                order = rng.permutation(len(rows))[: max(MOST_BATCHED_ROWS, 32 * size * args.world_size)]
                self._add(trainer.get_test_dataloader(select(rows, order.tolist())), size)
        self._batches = [self._batches[index] for index in rng.permutation(len(self._batches))]

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: int) -> Batch:
        return _collate(*self._batches[number % len(self)])

    def __iter__(self) -> Iterator[Batch]:
        return itertools.starmap(_collate, self._batches + self._short)

    def _add(self, loader: Any, size: int) -> None:
        self.rows += len(loader.dataset)
        batches = [list(map(int, batch)) for batch in loader.batch_sampler] or [list(range(len(loader.dataset)))]
        largest = max(map(len, batches))
        for batch in batches:
            (self._batches if len(batch) >= min(size, largest) else self._short).append((loader, batch))
        if largest < size:
            warnings.warn(
                f"The held-out set is smaller than one batch of {size}. A summed or contrastive loss is then not "
                "comparable with the training loss, and any loss is a poor guide. Hold out more examples.",
                stacklevel=3,
            )


def _collate(loader: DataLoader[Any], positions: list[int]) -> Batch:
    return loader.collate_fn([loader.dataset[position] for position in positions])


def _named_parts(dataset: Any) -> dict[str, Any]:
    return dict(dataset) if isinstance(dataset, Mapping) else {"": dataset}


def _has_examples(dataset: Any) -> bool:
    return len(dataset) > 0 if is_indexable(dataset) else isinstance(dataset, Iterable) and not isinstance(dataset, str)
