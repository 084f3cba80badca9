"""A head start for a trainer's model, from a sample of its training set."""

import math
from typing import Any

from torch.utils.data import DataLoader

from ..errors import brief
from ..heads import start_head, why_not_start_head
from ..heads.start import rows_to_read
from ..steering.run import aside
from .held_out import HeldOutBatches
from .rows import is_indexable
from .trainer_run import TrainerRun


def started_head(run: TrainerRun, loader: DataLoader[Any]) -> str | None:
    """Start the head, and say so in a sentence. None for a model that cannot have that."""
    trainer = run.trainer
    args = trainer.args
    if why_not_start_head(run.model):
        return None
    if trainer.is_deepspeed_enabled:
        return "The head starts as it came: DeepSpeed trains its own copy of the weights."
    if not is_indexable(trainer.train_dataset):
        return "The head starts as it came: a stream cannot be read ahead."
    rows_per_batch = trainer.state.train_batch_size * args.world_size
    if not _reads_all(loader, len(trainer.train_dataset), rows_per_batch):
        return "The head starts as it came: the trainer's loader leaves out some of the training set."
    rows = rows_to_read(run.total_steps * args.gradient_accumulation_steps * rows_per_batch)
    try:
        with aside(run.model):
            sample = HeldOutBatches(trainer, trainer.train_dataset)
            count = min(len(sample), math.ceil(rows / rows_per_batch))
            batches = (run.prepared(sample[number], {}) for number in range(count))
            return str(start_head(run.model, batches, loss_fn=lambda _, batch: run.loss_of([batch])))
    except Exception as error:  # rows that only the user's own loader or loss can read must not cost them the run
        return f"The head starts as it came ({type(error).__name__}: {brief(error, 120)})."


def _reads_all(loader: DataLoader[Any], rows: int, rows_per_batch: int) -> bool:
    """A loader may train on one fold of a data set, and the others must then stay unseen."""
    dataset: Any = getattr(loader, "dataset", None)
    return is_indexable(dataset) and len(dataset) == rows and (len(loader) + 1) * rows_per_batch > rows
