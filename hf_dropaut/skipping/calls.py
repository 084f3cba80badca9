"""The calls that a run makes of its backbone. They can be run again at other rates, whatever loss made them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from ..batches import count_rows, device_of, logits_of, split_labels, to_device
from ..heads.sample import spread
from ..methods.run import Run
from .attach import lent
from .families import Inputs, backbones_in, classifier_in, family_of

_AUTOCAST = "autocast_dtype"


class _SeenEnoughError(Exception):
    pass


def as_call(inputs: Inputs, device: torch.device) -> dict[str, Any]:
    """A backbone's inputs, with the precision that it is running in."""
    is_cast = torch.is_autocast_enabled(device.type)
    return {**inputs, _AUTOCAST: torch.get_autocast_dtype(device.type) if is_cast else None}


def read_call(run: Run, call: Inputs) -> Tensor:
    """The logits of the stock classifier around the backbone, which takes the same arguments."""
    (backbone,) = backbones_in(run.model)
    classifier = backbone if family_of(backbone).is_timm else classifier_in(run.model)
    inputs = to_device(classifier, split_labels(call)[0])
    dtype = inputs.pop(_AUTOCAST)
    with torch.autocast(device_of(classifier).type, dtype, enabled=dtype is not None):
        return run.in_label_units(logits_of(classifier(**inputs)))


def calls_for(run: Run, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """The distinct calls that the user's loss makes on each batch, on the CPU. A single one gets the batch's labels.

    Once the loss is known to make only one, it is stopped there, so that no block runs.
    """
    (backbone,) = backbones_in(run.model)
    device = device_of(backbone)
    made: list[dict[str, Any]] = []
    is_single = False

    def listen(inputs: Inputs) -> None:
        made.append(send_to_device(as_call(inputs, device), "cpu"))
        if is_single:
            raise _SeenEnoughError

    for batch in batches:
        made.clear()
        with lent(backbone, listener=listen), torch.compiler.set_stance("force_eager"), suppress(_SeenEnoughError):
            run.loss(to_device(run.model, batch))
        is_single = len(made) == 1
        distinct = [call for index, call in enumerate(made) if not any(_is_same(call, one) for one in made[:index])]
        labels = split_labels(batch)[1]
        if len(distinct) == 1 and isinstance(labels, Tensor) and labels.shape[:1] == (count_rows(distinct[0]),):
            distinct[0]["labels"] = labels.cpu()
        yield from distinct


def spread_over(batches: Iterable[Any], count: int) -> list[Any]:
    """At most `count` evenly spaced batches of an unknown number, since a set may be sorted by class."""
    kept: list[Any] = []
    stride = 1
    for index, batch in enumerate(batches):
        if index % stride == 0:
            kept.append(send_to_device(batch, "cpu"))
        if len(kept) == 2 * count:
            kept = kept[::2]
            stride *= 2
    return [kept[index] for index in spread(len(kept), count)]


def _is_same(first: Inputs, second: Inputs) -> bool:
    tensors = [name for name, value in first.items() if isinstance(value, Tensor)]
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in tensors)
