"""Checksums of a run's weights, arguments, data and settings. What its code does with them is for `replay` to see."""

import functools
import hashlib
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers

from .rows import checksum_of_rows
from .shared import helpers_of

# What decides where results go, or how they are shown.
_IDLE_ARGUMENTS = ("output_dir", "run_name", "hub_", "push_to_hub", "report_to", "disable_tqdm", "log_", "logging_dir")
_LISTED_APART = ("args", "train_dataset", "eval_dataset")
_DEPTH = 8  # of the containers that hold settings


def fingerprint(trainer: transformers.Trainer, test: object) -> dict[str, str]:
    """Return a checksum for each part of the set-up, by the name that a message gives it."""
    from .. import __version__

    args = trainer.args
    arguments = vars(args) | args.to_dict()  # `to_dict` lacks those that a subclass adds
    arguments = {name: value for name, value in arguments.items() if not name.startswith(_IDLE_ARGUMENTS)}
    attributes = {name: value for name, value in vars(trainer).items() if name not in _LISTED_APART}
    weights = dict(trainer.model.named_parameters()) | dict(trainer.model.named_buffers())
    parts = {
        "model": [weights, getattr(trainer.model, "config", None)],
        "training arguments": [arguments, args.device.type, args.n_gpu],
        "training set": _describe_data(trainer.train_dataset),
        "evaluation set": _describe_data(trainer.eval_dataset),
        "test set": _describe_data(test),
        "trainer": [attributes, getattr(trainer.lr_scheduler, "__dict__", None)],
        "callbacks, collator, loss or metric": [(helper, vars(helper)) for helper in helpers_of(trainer)],
        "library versions": [__version__, str(torch.__version__), transformers.__version__],
    }
    return {name: _checksum(part) for name, part in parts.items()}


def fingerprint_options(options: Mapping[str, object]) -> dict[str, str]:
    """Return the one more checksum that a steered run has."""
    return {"steering options": _checksum({**options, "held_out": _describe_data(options.get("held_out"))})}


def _describe_data(dataset: Any) -> object:
    if isinstance(dataset, Mapping):
        return {name: _describe_data(part) for name, part in dataset.items()}
    return None if dataset is None else checksum_of_rows(dataset)


def _checksum(value: Any, depth: int = _DEPTH) -> str:
    """Numbers, strings, arrays and containers of them count by their values, and any other object by its class."""
    content: Any = type(value).__qualname__.encode()
    if value is None or isinstance(value, str | int | float | np.generic):
        content = ascii(value).encode()
    elif isinstance(value, torch.Tensor) and not value.is_meta and value.layout == torch.strided:
        numbers = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        content = hashlib.sha256(numbers.data).digest() + bytes([value.requires_grad])
    elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
        content = value.tobytes()
    elif isinstance(value, Namespace | SimpleNamespace) or is_dataclass(value):
        return _checksum(getattr(value, "__dict__", None), depth)
    elif isinstance(value, functools.partial):
        return _checksum([value.args, value.keywords], depth)
    elif isinstance(value, Mapping | list | tuple | set) and depth:
        items = value.items() if isinstance(value, Mapping) else value
        checksums = [_checksum(item, depth - 1) for item in items]
        content = "".join(checksums if isinstance(value, list | tuple) else sorted(checksums)).encode()
    return hashlib.sha256(content).hexdigest()[:32]
