"""One run of `hf-dropaut train`, as the methods see it, and the options that its flags give them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from hf_dropaut.batches import to_device
from hf_dropaut.heads.sample import MAX_ROWS
from hf_dropaut.layers import all_layers
from hf_dropaut.methods import HeldOut, Options, Run
from hf_dropaut.methods.dropout import Reading
from hf_dropaut.sites.pretrained import is_pretrained

from ..data.batching import Batch, Examples, load_batches, ordered_batches, shuffled_batches
from .checkpoints import Progress
from .metrics import my_share
from .settings import LoopSettings
from .setup import Data

_HELD_OUT = 11  # a random stream
_HEAD_SAMPLE = 12  # another
_LOG_POINTS = 100


class CommandRun(Run):
    """A `Run` whose held-out data are the validation split, if it `validates`."""

    def __init__(
        self, model: Any, data: Data, settings: LoopSettings, *, total_steps: int, rows_per_step: int, validates: bool
    ) -> None:
        self.model = model
        self.total_steps = total_steps
        self.steps_per_pass = math.ceil(len(data.train.labels) / rows_per_step)
        self.batches_per_step = settings.gradient_accumulation_steps
        self.held_out = HeldOut(len(data.validation.labels), "the validation split") if validates else None
        self.is_pretrained = is_pretrained(model)
        self._data = data
        self._settings = settings
        self._rows_per_step = rows_per_step

        size = settings.per_device_train_batch_size
        batches = shuffled_batches(data.validation, size, 1, np.random.default_rng([settings.seed, _HELD_OUT]))
        whole = [batch for batch in batches if len(batch) == size] or batches
        self._whole_batches = my_share(whole) or whole

    def loss(self, batch: Batch) -> Tensor:
        return self._data.task.loss(self.model, to_device(self.model, batch), self._settings.label_smoothing_factor)

    def held_out_loss(self, number: int) -> Tensor:
        rows = self._whole_batches[number % len(self._whole_batches)]
        return self.loss(self._data.validation.batch(rows.tolist()))

    def in_label_units(self, outputs: Tensor) -> Tensor:
        return self._data.task.in_label_units(self.model, outputs)

    def held_out_batches(self) -> Iterable[Batch]:
        return validation_batches(self._data.validation, self._settings.eval_batch_size, self._settings.seed)

    def training_batches(self, share: float, most: int) -> Iterable[Batch]:
        train = self._data.train
        count = min(most, round(share * self.total_steps * self._rows_per_step))
        order = np.random.default_rng([self._settings.seed, _HEAD_SAMPLE]).permutation(len(train.labels))
        batches = ordered_batches(train, self._settings.eval_batch_size, order[: max(1, count)])
        return load_batches(train, my_share(batches))


def validation_batches(validation: Examples, size: int, seed: int) -> Iterable[Batch]:
    """This process's share of a sample. A batch has texts of one length, and the batches are in random order."""
    rng = np.random.default_rng(seed)
    batches = ordered_batches(validation, size, rng.permutation(len(validation.labels))[:MAX_ROWS])
    return load_batches(validation, my_share([batches[index] for index in rng.permutation(len(batches))]))


def options_of(settings: LoopSettings, run: CommandRun, replay: Progress | None) -> Options:
    """A model with fixed or paper-mode dropout is a baseline, and so is a stock one. It trains with no help."""
    is_steered = any(layer.steered for layer in all_layers(run.model).values())
    schedule = None
    if is_steered and settings.strength is not None:
        schedule = _held_at(settings.strength)
    elif is_steered and replay:
        schedule = _schedule_of(replay, run.steps_per_pass or 1)
    return Options(
        steer_dropout=is_steered,
        every=None if is_steered else max(4, run.total_steps // _LOG_POINTS),
        schedule=schedule,
        head_start=is_steered and not settings.no_head_start,
        average=is_steered and not settings.no_average,
        calibrate=settings.calibrates,
    )


def _held_at(strength: float) -> list[Reading]:
    return [Reading(0, math.nan, math.nan, strength=strength)]


def _schedule_of(earlier: Progress, steps_per_epoch: int) -> list[Reading]:
    """The schedule that gives each epoch the strength that it had in an earlier run, on fewer examples."""
    assert earlier.best is not None
    stretch = earlier.best["epoch"] * steps_per_epoch / earlier.best["step"]
    return [
        Reading(math.ceil(past["step"] * stretch), past["loss"], past["drop_rate"], strength=past["strength"])
        for past in earlier.steering["history"]
        if "strength" in past
    ] or _held_at(0.0)
