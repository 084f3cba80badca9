"""At most a few thousand rows of some batches, spread over them all, since a set may be sorted by class."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..batches import count_rows, split_labels
from ..errors import DropAutError
from ..progress import with_progress

Batch = Mapping[str, Any] | Sequence[Any]

MAX_ROWS = 4096
BATCH_SIZE = 64  # for a whole set that is given as one batch
_REMEDY = (
    "Pass batches of tensors: trainer.get_eval_dataloader(), or DataLoader(dataset, batch_size=32, collate_fn=...)."
)


def sample_batches(
    data: Iterable[Batch] | Batch, most_rows: int = MAX_ROWS, stage: str | None = None
) -> Iterator[Batch]:
    """The batches to run the model on. A slow pass shows a progress bar, if `stage` gives it a title."""
    batches = _as_batches(data)
    if type(batches) is DataLoader and batches.batch_sampler and not isinstance(batches.dataset, IterableDataset):
        batches = _thinned_loader(batches, most_rows)
    count = _length(batches)
    room = most_rows
    share = 1.0
    if stage is not None:
        batches = with_progress(batches, stage, count, "batch")
    for index, batch in enumerate(batches):
        size = _size(batch)
        if index == 0 and count and size:
            share = most_rows / (count * size)
        # A loader with a length is read to its end: Accelerate's keep the processes in step, and tidy up there.
        if room > 0 and size and _is_kept(index, share):
            yield batch if size <= room else _take(batch, spread(size, room))
            room -= size
        if room <= 0 and count is None:
            return


def _as_batches(data: Any) -> Iterable[Batch]:
    is_dataset = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    is_table = hasattr(data, "column_names") or hasattr(data, "columns")
    if is_dataset or is_table or isinstance(data, str | Tensor | np.ndarray) or not isinstance(data, Iterable):
        raise DropAutError(f"The data are a {type(data).__name__}, not an iterable of batches. {_REMEDY}")
    if isinstance(data, Mapping) or isinstance(split_labels(data)[1], Tensor | np.ndarray):  # type: ignore[arg-type]
        size = _size(data)  # type: ignore[arg-type]
        if size > BATCH_SIZE and _has_rows(data, size):
            return (_take(data, rows) for rows in spread(size, MAX_ROWS).split(BATCH_SIZE))
        return [data]  # type: ignore[list-item]
    return data


def _thinned_loader(loader: DataLoader, most_rows: int) -> Iterable[Batch]:
    """A loader of only the batches that will be kept, so that the others are never decoded."""
    assert loader.batch_sampler is not None
    rows = _length(loader.dataset)
    if rows is None or rows <= most_rows:
        return loader
    kept = [batch for index, batch in enumerate(loader.batch_sampler) if _is_kept(index, most_rows / rows)]
    return DataLoader(
        loader.dataset,
        batch_sampler=kept,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
    )


def _is_kept(index: int, share: float) -> bool:
    """True for an evenly spaced `share` of all indices, starting with 0."""
    return math.floor(index * share) > math.floor((index - 1) * share)


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except TypeError:  # a loader of a stream has the method, but no answer
        return None


def _size(batch: Batch) -> int:
    """The number of rows. A batch that does not show it counts as one."""
    inputs, labels = split_labels(batch)
    if labels is None:
        return count_rows(inputs) or 1
    token_ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    is_one_text = isinstance(token_ids, list) or getattr(token_ids, "ndim", None) == 1
    if is_one_text or isinstance(labels, int | float | np.ndarray | np.number) or getattr(labels, "ndim", None) == 0:
        raise DropAutError(f"The data hold single rows, or values that are not tensors. {_REMEDY}")
    return len(labels)


def spread(size: int, limit: int) -> Tensor:
    """At most `limit` evenly spaced positions among `size`."""
    kept = min(size, limit)
    return torch.arange(kept) * size // max(kept, 1)


def _has_rows(batch: Any, size: int) -> bool:
    """Whether all that the batch holds is tensors with a first axis of `size`."""
    if isinstance(batch, Mapping):
        return all(_has_rows(value, size) for value in batch.values())
    if isinstance(batch, tuple | list):
        return all(_has_rows(value, size) for value in batch)
    return isinstance(batch, Tensor) and batch.shape[:1] == (size,)


def _take(batch: Any, rows: Tensor) -> Batch:
    """These rows of the batch, or all of it if it cannot be cut."""
    if not _has_rows(batch, _size(batch)):
        return batch
    return recursively_apply(lambda tensor: tensor[rows], batch)
