"""A finished model's test scores, with what an interval over the test rows needs."""

from typing import Any

import numpy as np
import torch
from torch import nn

from hf_dropaut.batches import eval_mode
from hf_dropaut.comparison.interval import jackknife

from ..data.batching import load_batches, ordered_batches
from ..training.setup import Data


def score_on_test(model: nn.Module, data: Data, batch_size: int, *, samples: int = 0) -> dict[str, Any]:
    """All metrics as "test", and the headline and the loss "without_group", for each group of rows."""
    task = data.task
    batches = ordered_batches(data.test, batch_size)
    measured = []
    with torch.no_grad(), eval_mode(model):
        for batch in load_batches(data.test, batches):
            measured += task.measure(model, batch, samples).tolist()
    rows = np.array(measured)
    in_order = rows[np.argsort(np.concatenate(batches))]  # the order by length may differ between seeds
    without_group = jackknife(len(rows), lambda kept: task.summarise(in_order[kept]))
    kept_metrics = [name for name in (task.headline, task.loss_metric) if name in without_group]
    return {"test": task.summarise(rows), "without_group": {name: without_group[name] for name in kept_metrics}}
