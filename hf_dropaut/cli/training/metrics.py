"""Scoring a model on a split, in one process or several."""

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import nn

from accelerate import PartialState
from hf_dropaut.batches import eval_mode

from ..data.batching import Examples, load_batches, ordered_batches
from ..data.progress import with_progress
from ..tasks import Task, classification


def score(
    model: nn.Module,
    examples: Examples,
    batch_size: int,
    task: Task = classification.TASK,
    *,
    indices: np.ndarray | None = None,
    samples: int = 0,
    workers: int = 0,
) -> dict[str, float]:
    """The metrics on `examples`, or on those at `indices`; by Monte Carlo if `samples` is given.

    Processes share out the batches that one process would run, so no example is padded in or counted twice.
    """
    state = PartialState()
    batches = ordered_batches(examples, batch_size, indices)[state.process_index :: state.num_processes]
    loader = load_batches(examples, batches, workers=workers)
    rows = []
    with torch.no_grad(), eval_mode(model):
        for batch in with_progress(loader, "Scoring", len(batches), "batch") if state.is_main_process else loader:
            rows += task.measure(model, batch, samples).tolist()
    return task.summarise(np.array(gather_object(rows)))
