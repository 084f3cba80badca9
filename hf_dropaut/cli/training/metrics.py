"""Scoring a model on a split, in one process or several."""

from collections.abc import Iterable

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn

from hf_dropaut.batches import held_out_pass
from hf_dropaut.progress import with_progress

from ..data.batching import Examples, ordered_batches
from ..tasks import Task, classification


def my_share(batches: list[np.ndarray]) -> list[np.ndarray]:
    """Processes share out the batches that one process would run, so no example is padded in or counted twice."""
    state = PartialState()
    return batches[state.process_index :: state.num_processes]


def measure(
    model: nn.Module,
    examples: Examples,
    batch_size: int,
    task: Task,
    *,
    indices: np.ndarray | None = None,
    samples: int = 0,
    workers: int = 0,
    stage: str = "Scoring",
) -> np.ndarray:
    """The task's row of figures for each example, or for those at `indices`, in their order.

    With `samples`, the predictions are made by Monte Carlo.
    """
    batches = my_share(ordered_batches(examples, batch_size, indices))
    return gather_rows(model, task.measurements(model, examples, batches, samples, workers), batches, stage)


def gather_rows(model: nn.Module, figures: Iterable[Tensor], batches: list[np.ndarray], stage: str) -> np.ndarray:
    """Compute `figures`, one tensor for each of this process's `batches`. Returns all processes' rows in order."""
    if PartialState().is_main_process:
        figures = with_progress(figures, stage, len(batches), "batch")
    with held_out_pass(model):
        rows = [row for part in figures for row in part.tolist()]
    places = gather_object([int(place) for batch in batches for place in batch])
    return np.array(gather_object(rows))[np.argsort(places)]


def score(
    model: nn.Module, examples: Examples, batch_size: int, task: Task = classification.TASK, *, workers: int = 0
) -> dict[str, float]:
    return task.summarise(measure(model, examples, batch_size, task, workers=workers))
