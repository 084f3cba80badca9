"""Held-out losses for a loop that the user writes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from accelerate.utils import find_batch_size, send_to_device
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from ..batches import logits_of, run, to_device, unwrap
from ..errors import DropAutError

LossFunction = Callable[[Any, Any], float | Tensor]


class LoaderLoss:
    """The loss on each batch of a loader in turn. A short last batch is left out, since its loss may not compare."""

    def __init__(self, model: nn.Module, loader: Any, loss_fn: LossFunction | None) -> None:
        is_examples = (isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)) or hasattr(
            loader, "features"
        )
        if is_examples or isinstance(loader, Mapping | Tensor | str) or not isinstance(loader, Iterable):
            raise DropAutError(
                "held_out must give batches like those of training. Pass a DataLoader or a list of batches."
            )
        if (
            isinstance(loader, Sized)
            and not isinstance(getattr(loader, "dataset", None), IterableDataset)
            and not len(loader)
        ):
            raise DropAutError("held_out is empty. Give it at least one whole batch.")
        self.model, self.loader, self.loss_fn = model, loader, loss_fn or _usual_loss
        self.batches, self.position = self._cycle(), 0

    def __call__(self, updates: int) -> float | Tensor:
        skipped = updates - self.position if isinstance(self.loader, list | tuple) or updates < 1000 else 0
        batch, self.position = next(itertools.islice(self.batches, max(skipped, 0), None)), updates + 1  # on resuming
        device = next(self.model.parameters(), torch.empty(0)).device
        loss = self.loss_fn(self.model, send_to_device(batch, device))
        if not isinstance(loss, Tensor | float | int):
            raise DropAutError(
                f"loss_fn returned {type(loss).__name__}. It must return the loss, as in model(**batch).loss."
            )
        return loss

    def _cycle(self) -> Iterator[Any]:
        largest = 0
        while True:
            is_empty = True
            for batch in self.loader:
                is_empty, size = False, _size(batch)
                if size >= largest or not getattr(self.loader, "batch_size", True):
                    largest = largest or size
                    yield batch
            if is_empty:
                raise DropAutError(
                    "held_out has run out of batches. Pass a DataLoader or a list, which can be read again."
                )


def _size(batch: Any) -> int:
    try:
        return find_batch_size(batch)
    except (TypeError, ValueError, IndexError):  # it starts with something other than a tensor
        return 0


def _usual_loss(model: nn.Module, batch: Any) -> Tensor:
    """A Transformers model's own loss, or cross-entropy for `(inputs, labels)`."""
    if isinstance(batch, Mapping):
        if (loss := getattr(model(**to_device(model, batch)), "loss", None)) is not None:
            return loss
    else:
        output, labels = run(unwrap(model), batch)
        if labels is not None and not labels.is_floating_point():
            return nn.functional.cross_entropy(logits_of(output).float(), labels)
    raise DropAutError("The held-out batch gave no loss. Check that it has labels, or pass loss_fn=.")
