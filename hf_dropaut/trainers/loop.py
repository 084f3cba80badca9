"""One run of a loop that the user writes, as a `Steering` sees it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from typing import Any

import torch
from accelerate.utils import find_batch_size, recursively_apply, send_to_device
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from ..batches import LossFunction, device_of, logits_of, run, to_device, unwrap
from ..errors import DropAutError
from ..steering.run import aside, measure
from .finish import calibrated

_MOST_SKIPPED = 1000  # batches that a loader is read past, to resume where it was


class LoopRun:
    """A `Run` whose held-out batches come from a loader or a list."""

    has_reference = False

    def __init__(
        self,
        model: nn.Module,
        held_out: Iterable[Any] | None,
        loss_fn: LossFunction | None,
        *,
        total_steps: int,
        epochs: float | None,
        calibrate: bool,
    ) -> None:
        self.model = model
        self.total_steps = total_steps
        self.steps_per_pass = max(1, round(total_steps / epochs)) if epochs else None
        self.source = None if held_out is None else "the batches of held_out"
        self.calibrate = calibrate
        self._batches = None if held_out is None else LoaderBatches(held_out)
        self._loss_fn = loss_fn or _usual_loss

    def held_out_loss(self, number: int) -> float | Tensor:
        assert self._batches is not None
        loss = self._loss_fn(self.model, self._prepared(self._batches[number]))
        if not isinstance(loss, Tensor | float | int):
            raise DropAutError(
                f"loss_fn returned {type(loss).__name__}. It must return the loss, as in model(**batch).loss."
            )
        return loss

    def check(self) -> None:
        """Refuse held-out batches that give no loss.

        Any other failure shows again after the first step. Until then a framework may not have set the model up.
        """
        try:
            if self._batches is not None:
                measure(self, 0)
        except DropAutError:
            raise
        except Exception:
            return

    def finish(self) -> str | None:
        if not self.calibrate or self._batches is None:
            return None
        with aside(self.model), _generators_kept(self._batches.loader):
            return calibrated(self.model, map(self._prepared, self._batches.loader))

    def _prepared(self, batch: object) -> object:
        batch = send_to_device(batch, device_of(self.model))
        if hasattr(type(self.model), "training_step"):  # Lightning casts its batches under "bf16-true"
            dtype = next(self.model.parameters()).dtype
            return recursively_apply(lambda x: x.to(dtype) if x.is_floating_point() else x, batch)
        return batch


class LoaderBatches:
    """The batches of a loader, round and round. A short last one is left out, since its loss may not compare."""

    def __init__(self, loader: Any) -> None:
        is_examples = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
        if is_examples or hasattr(loader, "features") or isinstance(loader, Mapping | Tensor | str):
            loader = None
        if not isinstance(loader, Iterable):
            raise DropAutError(
                "held_out must give batches like those of training. Pass a DataLoader or a list of batches."
            )
        is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        if isinstance(loader, Sized) and not is_stream and not len(loader):
            raise DropAutError("held_out is empty. Give it at least one whole batch.")
        # The end of a loader that Accelerate has prepared would end its gradient accumulation.
        self.loader: Any = getattr(loader, "base_dataloader", loader)
        self._cycle = self._round_and_round()
        self._number = -1
        self._batch: object = None

    def __getitem__(self, number: int) -> object:
        if isinstance(self.loader, Sequence) and not isinstance(self.loader, list | tuple):  # it makes each on demand
            return self.loader[number % len(self.loader)]
        if number != self._number:
            skipped = number - self._number - 1 if isinstance(self.loader, Sequence) or number < _MOST_SKIPPED else 0
            with _generators_kept(self.loader):
                self._batch = next(itertools.islice(self._cycle, max(skipped, 0), None))
            self._number = number
        return self._batch

    def _round_and_round(self) -> Iterator[object]:
        first_size = None
        while True:
            is_empty = True
            for batch in self.loader:
                is_empty = False
                first_size = first_size or _size(batch)
                if _size(batch) >= first_size or not getattr(self.loader, "batch_size", True):
                    yield batch
            if is_empty:
                raise DropAutError(
                    "held_out has run out of batches. Pass a DataLoader or a list, which can be read again."
                )


@contextmanager
def _generators_kept(loader: object) -> Iterator[None]:
    """A loader may share its generator with the training loader, whose order must not change."""
    generator = getattr(loader, "generator", None)
    if not isinstance(generator, torch.Generator):
        yield
        return
    state = generator.get_state()
    try:
        yield
    finally:
        generator.set_state(state)


def _size(batch: object) -> int:
    with suppress(TypeError, ValueError, IndexError):  # it starts with something other than a tensor
        return find_batch_size(batch)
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
