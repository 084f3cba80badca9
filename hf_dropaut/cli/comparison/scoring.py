"""A trained model's test scores by each way of predicting, with what an interval over the test rows needs."""

import copy
import time
from collections.abc import Collection
from typing import Any

from torch import nn

from hf_dropaut.comparison.interval import jackknife

from ..training.finish import calibrate_on_validation, fit_once
from ..training.metrics import measure, score
from ..training.settings import TrainSettings
from ..training.setup import Data
from .methods import MONTE_CARLO, SCALE, UNIFORM


def score_ways(
    model: nn.Module,
    data: Data,
    settings: TrainSettings,
    ways: Collection[str],
    trained: dict[str, Any],
    *,
    calibrates: bool,
) -> dict[str, dict[str, Any]]:
    """Finish the model as `train` does, and score it. `trained` has its "validation" scores and "seconds" so far."""
    size = settings.eval_batch_size
    scaled = None
    if SCALE in ways:  # scale vectors come before the temperature
        scaled = copy.deepcopy(model) if calibrates else model

    began = time.monotonic()
    if calibrates:
        calibrate_on_validation(model, data, size, settings.seed)
    seconds = trained["seconds"] + time.monotonic() - began
    scores = {UNIFORM: trained | {"seconds": seconds} | _score_on_test(model, data, size)}
    if MONTE_CARLO in ways:
        scores[MONTE_CARLO] = scores[UNIFORM] | _score_on_test(model, data, size, samples=settings.mc_samples)

    if scaled is not None:
        began = time.monotonic()
        fitted = fit_once(scaled, data, settings, before_calibration=calibrates)
        if calibrates:
            calibrate_on_validation(scaled, data, size, settings.seed)
        scores[SCALE] = scores[UNIFORM] | {"seconds": trained["seconds"] + time.monotonic() - began}
        if fitted["epoch"]:
            scores[SCALE]["validation"] = score(scaled, data.validation, size, data.task)
            scores[SCALE] |= _score_on_test(scaled, data, size)
    return scores


def _score_on_test(model: nn.Module, data: Data, batch_size: int, *, samples: int = 0) -> dict[str, Any]:
    """All metrics as "test", and the headline and the loss "without_group", for each group of rows."""
    task = data.task
    rows = measure(model, data.test, batch_size, task, samples=samples)
    without_group = jackknife(len(rows), lambda kept: task.summarise(rows[kept]))
    kept_metrics = [name for name in (task.headline, task.loss_metric) if name in without_group]
    return {"test": task.summarise(rows), "without_group": {name: without_group[name] for name in kept_metrics}}
