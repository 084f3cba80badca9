"""One run of a loop that the user writes, as the methods see it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any

from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from .. import processes
from ..batches import LossFunction, count_rows, device_of, held_out_pass, logits_of, loss_in, run, to_device, unwrap
from ..errors import DropAutError
from ..heads.sample import sample_batches
from ..methods.run import HeldOut, Run, UnavailableError
from ..sites.pretrained import is_pretrained
from .overlap import without_training_rows
from .rows import is_indexable

_MOST_SKIPPED = 1000  # batches that a loader is read past, to resume where it was
_SHARDING_WRAPPERS = ("FullyShardedDataParallel", "DeepSpeedEngine")


class LoopRun(Run):
    """A `Run` whose batches come from loaders or lists."""

    def __init__(
        self,
        model: nn.Module,
        *,
        train: Iterable[Any] | None,
        held_out: Iterable[Any] | None,
        loss_fn: LossFunction | None,
        total_steps: int,
        epochs: float | None,
    ) -> None:
        self.model = model
        self.total_steps = total_steps
        self.steps_per_pass = max(1, round(total_steps / epochs)) if epochs else None
        self._loss_fn = loss_fn or _usual_loss
        self._train: Any = None if train is None else _loader_of(train, "train")
        self._loader: Any = None if held_out is None else _loader_of(held_out, "held_out")
        self._cycle = LoaderCycle(self._loader)
        self.held_out = None if held_out is None else HeldOut(None, "held_out")
        self.is_pretrained = is_pretrained(model)
        self.is_sharded = any(type(module).__name__ in _SHARDING_WRAPPERS for module in model.modules())
        train_set, held_out_set = _whole_data_set(self._train), _whole_data_set(self._loader)
        if train_set is not None and held_out_set is not None:
            without_training_rows(held_out_set, [train_set], "held_out")

    def held_out_pass(self) -> AbstractContextManager[None]:
        return held_out_pass(self.model, self._loader, self._train)

    def loss(self, batch: Any) -> float | Tensor:
        loss = self._loss_fn(self.model, batch)
        if not isinstance(loss, Tensor | float | int):
            raise DropAutError(
                f"loss_fn returned {type(loss).__name__}. It must return the loss, as in model(**batch).loss."
            )
        return loss

    def held_out_loss(self, number: int) -> float | Tensor:
        return self.loss(self._on_device(self._cycle[number]))

    def held_out_batches(self) -> Iterator[Any]:
        return map(self._on_device, () if self._loader is None else self._loader)

    def training_batches(self, share: float, most: int) -> Iterator[Any]:
        train = self._train
        if train is None:
            raise UnavailableError("steer was not given the training batches as train=")
        if not hasattr(train, "__len__") or isinstance(getattr(train, "dataset", train), IterableDataset):
            raise UnavailableError("the training set is a stream, which cannot be sampled before training")
        batch_size = getattr(train, "batch_size", None) or count_rows(next(iter(train)))
        rows = min(most // processes.count(), round(share * self.total_steps * batch_size))
        return map(self._on_device, sample_batches(train, max(rows, 1)))

    def require_held_out_loss(self) -> None:
        """Refuse held-out batches that give no loss.

        Any other failure shows again after the first step. Until then a framework may not have set the model up.
        """
        try:
            if self.held_out is not None:
                with self.held_out_pass():
                    self.held_out_loss(0)
        except DropAutError:
            raise
        except Exception:
            return

    def _on_device(self, batch: object) -> object:
        batch = send_to_device(batch, device_of(self.model))
        if hasattr(type(self.model), "training_step"):  # Lightning casts its batches under "bf16-true"
            dtype = next(self.model.parameters()).dtype
            return recursively_apply(lambda x: x.to(dtype) if x.is_floating_point() else x, batch)
        return batch


class LoaderCycle:
    """The batches of a loader, round and round. A short last one is left out, since its loss may not compare."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._cycle = self._round_and_round()
        self._number = -1
        self._batch: object = None

    def __getitem__(self, number: int) -> object:
        if number != self._number:
            skipped = number - self._number - 1 if isinstance(self.loader, Sequence) or number < _MOST_SKIPPED else 0
            self._batch = next(itertools.islice(self._cycle, max(skipped, 0), None))
            self._number = number
        return self._batch

    def _round_and_round(self) -> Iterator[object]:
        first_size = None
        while True:
            is_empty = True
            for batch in self.loader:
                is_empty = False
                first_size = first_size or count_rows(batch)
                if count_rows(batch) >= first_size or not getattr(self.loader, "batch_size", True):
                    yield batch
            if is_empty:
                raise DropAutError(
                    "held_out has run out of batches. Pass a DataLoader or a list, which can be read again."
                )


def _loader_of(batches: Any, name: str) -> Any:
    is_examples = isinstance(batches, Dataset) and not isinstance(batches, IterableDataset)
    is_table = hasattr(batches, "features") or isinstance(batches, Mapping | Tensor | str)
    if is_examples or is_table or not isinstance(batches, Iterable):
        raise DropAutError(f"{name} must give batches like those of training. Pass a DataLoader or a list of batches.")
    is_stream = isinstance(getattr(batches, "dataset", None), IterableDataset)
    if isinstance(batches, Sized) and not is_stream and not len(batches):
        raise DropAutError(f"{name} is empty. Give it at least one whole batch.")
    # The end of a loader that Accelerate has prepared would end its gradient accumulation.
    return getattr(batches, "base_dataloader", batches)


def _whole_data_set(loader: Any) -> Any:
    """None unless the loader reads all of one. Two loaders may read one data set through samplers that split it."""
    dataset: Any = getattr(loader, "dataset", None)
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return dataset if is_indexable(dataset) and isinstance(sampler, Sized) and len(sampler) == len(dataset) else None


def _usual_loss(model: nn.Module, batch: Any) -> Tensor:
    """A Transformers model's own loss, or cross-entropy for `(inputs, labels)`."""
    if isinstance(batch, Mapping):
        if (loss := loss_in(model(**to_device(model, batch)))) is not None:
            return loss
    else:
        output, labels = run(unwrap(model), batch)
        if labels is not None and not labels.is_floating_point():
            return nn.functional.cross_entropy(logits_of(output).float(), labels)
    raise DropAutError("The held-out batch gave no loss. Check that it has labels, or pass loss_fn=.")
