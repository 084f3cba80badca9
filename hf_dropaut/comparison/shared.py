"""A callback, collator, loss or metric that serves every trainer must carry no state from one run to the next."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ..errors import DropAutError, brief
from ..trainers.rows import is_of_datasets

_CALLABLES = ("data_collator", "compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics")


def shows_progress(callback: object) -> bool:
    return type(callback).__name__ in ("PrinterCallback", "ProgressCallback", "NotebookProgressCallback")


def helpers_of(trainer: "transformers.Trainer") -> list[Any]:
    """Return the trainer's callbacks, and those of its callables that are objects with attributes."""
    callbacks = [callback for callback in trainer.callback_handler.callbacks if not shows_progress(callback)]
    callables = [getattr(trainer, name) for name in _CALLABLES]
    owners = [value.__self__ if isinstance(value, MethodType) else value for value in callables]
    not_helpers = (FunctionType, type, transformers.Trainer, transformers.PreTrainedTokenizerBase)
    return callbacks + [value for value in owners if hasattr(value, "__dict__") and not isinstance(value, not_helpers)]


@contextmanager
def attributes_copied(helper: object, trainer: "transformers.Trainer") -> Iterator[None]:
    """Let the block work on a deep copy of the helper's attributes, and then give it its own back."""
    own = dict(vars(helper))
    uncopied = {id(value): value for value in _left_uncopied(helper, trainer)}
    try:
        vars(helper).update(copy.deepcopy(own, uncopied))
    except Exception as error:
        raise DropAutError(
            f"One {type(helper).__name__} serves every trainer, and its state cannot be copied ({brief(error)}), so a "
            "run would go on where the last one stopped. Build it inside make_trainer."
        ) from None
    try:
        yield
    finally:
        vars(helper).clear()
        vars(helper).update(own)


def _left_uncopied(helper: object, trainer: "transformers.Trainer") -> Sequence[object]:
    """Return the trainer with its parts, and any model, tokenizer or data that this helper holds."""
    kept = [trainer, trainer.train_dataset, trainer.eval_dataset, trainer.optimizer, *helpers_of(trainer)]
    kept += [*trainer.model.modules(), *trainer.model.parameters()]
    if isinstance(helper, nn.Module):
        kept += [*helper.children(), *helper.parameters()]
    large = (nn.Module, Dataset, DataLoader, ModuleType, transformers.Trainer, transformers.PreTrainedTokenizerBase)
    return kept + [value for value in vars(helper).values() if isinstance(value, large) or is_of_datasets(value)]
