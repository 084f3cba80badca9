"""The DropAut paper's protocol for its MLP: choose the epoch on validation data, then train afresh on all the data."""

from dataclasses import replace
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.utils import set_seed

from ..data.splits import Splits
from ..errors import DropAutError
from .build import Data, build_model
from .checkpoints import Checkpoints, Progress, find_checkpoint, read_progress
from .loop import TrainingLoop
from .settings import TrainSettings

RETRAIN = "retrain"  # the folder of its checkpoints


def with_validation_in_train(splits: Splits) -> Splits:
    train, validation = splits.train, splits.validation
    if validation.table is not train.table:
        raise DropAutError("--retrain_on_all needs a validation split that is carved from train. Give none.")
    indices, labels = np.r_[train.indices, validation.indices], np.r_[train.labels, validation.labels]
    order = indices.argsort()
    return replace(splits, train=replace(train, indices=indices[order], labels=labels[order]))


def retrain(
    accelerator: Accelerator,
    config: Any,
    data: Data,
    settings: TrainSettings,
    first: Progress,
    checkpoints: Checkpoints | None,
) -> Any:
    """A new model, trained on `data`. Its training time is added to that of `first`."""
    accelerator.free_memory()  # or its checkpoints would hold the first model as well
    set_seed(settings.seed)
    loop = RetrainingLoop(accelerator, build_model(settings, config, data), data, settings, checkpoints, first=first)
    set_seed(settings.seed + 1, device_specific=True)
    if checkpoints and (checkpoint := find_checkpoint("latest", checkpoints.folder)):
        loop.resume(checkpoint, read_progress(checkpoint, checkpoints.identity))
    first.seconds += loop.run().seconds
    return loop.model


class RetrainingLoop(TrainingLoop):
    """Trains for as many epochs as `first` chose. No data are held out now, so it repeats the steering of `first`."""

    def __init__(self, *args: Any, first: Progress) -> None:
        super().__init__(*args)
        assert first.best is not None
        self.first, self.pace = first, first.best["step"] / first.best["epoch"] / self.steps_per_epoch
        self.last_step = min(self.last_step, max(1, round(first.best["epoch"] * self.steps_per_epoch)))

    def _move_levels(self, train_loss: float) -> dict[str, float]:
        previous = self.progress.losses[-1]["step"] if self.progress.losses else 0
        for entry in self.first.losses:
            if previous * self.pace < entry["step"] <= self.progress.step * self.pace:
                self.steering.update(entry["loss"], entry["held_out_loss"])
        return {}

    def _validate(self) -> None:
        """There is nothing to choose: the last weights are kept."""
