"""Which examples form which batch. Every choice follows from the seed, so a run can resume at any step."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

Batch = dict[str, Tensor]
_BATCHES_PER_GROUP = 50


class Examples(Protocol):
    """A prepared split. `lengths` is None when all examples have the same size."""

    labels: np.ndarray
    lengths: np.ndarray | None

    def batch(self, indices: Sequence[int], augmentation_seed: int | None = None) -> Batch: ...


def batch_labels(labels: np.ndarray, class_count: int) -> Tensor:
    """A batch's labels. Several for each example are kept as lists of ids, and become rows of 0 and 1 only here."""
    if labels.dtype != object:
        return torch.from_numpy(labels)
    marks = np.zeros((len(labels), class_count), np.float32)
    for row, ids in enumerate(labels):
        marks[row, ids] = 1
    return torch.from_numpy(marks)


def shuffled_batches(examples: Examples, size: int, parts: int, rng: np.random.Generator) -> list[np.ndarray]:
    """One epoch of batches, with texts of similar length together to save padding.

    The last batch is topped up until it splits into `parts` equal parts, of two examples or more for BatchNorm's sake.
    """
    order = rng.permutation(len(examples.labels))
    last = len(order) % size
    if last:
        order = np.resize(order, len(order) - last + min(size, max(2, -(-last // parts)) * parts))
    if (lengths := examples.lengths) is not None:
        groups = np.split(order, range(size * _BATCHES_PER_GROUP, len(order), size * _BATCHES_PER_GROUP))
        order = np.concatenate([group[np.argsort(lengths[group], kind="stable")] for group in groups])
    batches = np.split(order, range(size, len(order), size))
    return [batches[index] for index in rng.permutation(len(batches))]


def ordered_batches(examples: Examples, size: int, indices: np.ndarray | None = None) -> list[np.ndarray]:
    """Batches for evaluation, longest first."""
    order = np.arange(len(examples.labels)) if indices is None else indices
    if examples.lengths is not None:
        order = order[np.argsort(-examples.lengths[order], kind="stable")]
    return np.split(order, range(size, len(order), size))


def spread_batch(examples: Examples, size: int) -> Batch:
    """Examples from all over the split, which may be sorted by class."""
    count = len(examples.labels)
    return examples.batch(np.linspace(0, count - 1, min(size, count), dtype=int).tolist())


def _load(examples: Examples, request: tuple[np.ndarray, int | None]) -> Batch:
    indices, seed = request
    return examples.batch(indices.tolist(), seed)


def load_batches(
    examples: Examples, batches: Sequence[np.ndarray], *, seeds: Sequence[int] | None = None, workers: int = 0
) -> DataLoader[Batch]:
    """A loader of these batches. With `seeds`, one for each batch, they are augmented."""
    requests: Any = list(zip(batches, [None] * len(batches) if seeds is None else seeds, strict=True))
    load: Any = partial(_load, examples)
    # A loader without its own generator draws from the global one, which would shift the masks of a resumed run.
    return DataLoader(requests, batch_size=None, collate_fn=load, num_workers=workers, generator=torch.Generator())
