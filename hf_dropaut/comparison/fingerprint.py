"""Checksums of a run's weights, arguments, data and settings. What its code does with them is for `replay` to see."""

import hashlib
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ..trainers.rows import is_of_datasets
from .building import shows_progress
from .contents import PLAIN, walk
from .rows import checksum_of_rows

if TYPE_CHECKING:
    from transformers import Trainer

# What decides where results go, or how they are shown.
_IDLE_ARGUMENTS = ("output_dir", "run_name", "hub_", "push_to_hub", "report_to", "disable_tqdm", "log_", "logging_dir")
_LISTED_APART = {"args", "model", "model_wrapped", "train_dataset", "eval_dataset", "callback_handler"}


def fingerprint(trainer: "Trainer", test: object) -> dict[str, str]:
    """Return a checksum for each part of the set-up, by the name that a message gives it."""
    from .. import __version__

    args = trainer.args
    added = {name: value for name, value in vars(args).items() if not name.startswith("_")}  # by a subclass too
    arguments = {
        name: value for name, value in (added | args.to_dict()).items() if not name.startswith(_IDLE_ARGUMENTS)
    }
    attributes = {name: value for name, value in vars(trainer).items() if name not in _LISTED_APART}
    callbacks = [callback for callback in trainer.callback_handler.callbacks if not shows_progress(callback)]
    return {
        "model": _checksum(trainer.model.modules()),
        "training arguments": _checksum([*sorted(arguments.items()), args.device.type, args.n_gpu]),
        "training set": _checksum(_describe_data(trainer.train_dataset)),
        "evaluation set": _checksum(_describe_data(trainer.eval_dataset)),
        "test set": _checksum(_describe_data(test)),
        "trainer": _checksum([type(trainer), *sorted(attributes.items())]),
        "callbacks": _checksum(callbacks),
        "library versions": _checksum([__version__, str(torch.__version__), transformers.__version__]),
    }


def fingerprint_options(options: Mapping[str, object]) -> dict[str, str]:
    """Return the one more checksum that a steered run has."""
    others = {name: value for name, value in options.items() if name != "held_out"}
    schedule = list(others.pop("schedule", None) or ())  # type: ignore[call-overload]
    return {"steering options": _checksum([others, *schedule, *_describe_data(options.get("held_out"))])}


def _describe_data(dataset: Any) -> list[object]:
    if dataset is None:
        return []
    if isinstance(dataset, Mapping):
        return [(name, _describe_data(part)) for name, part in dataset.items()]
    if is_of_datasets(dataset):  # its format has any transform, which the stored rows do not show
        return [checksum_of_rows(dataset), dataset.format]
    return [checksum_of_rows(dataset)]


def _checksum(roots: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in walk(roots):
        digest.update(ascii(_label(value)).encode())
        if isinstance(value, Tensor) and not value.is_meta and value.layout == torch.strided:
            digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
            digest.update(value.tobytes())
    return digest.hexdigest()[:32]


def _label(value: object) -> object:
    """Return a plain value as it is, and the name of a class, of a function or of any other object's class."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.requires_grad
    return (value if isinstance(value, type | FunctionType) else type(value)).__qualname__
