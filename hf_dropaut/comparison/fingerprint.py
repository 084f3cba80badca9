"""Checksums of all that decides a run, so that a stored run is reused only for the very same set-up.

They describe the trainer as it was built, not the function that built it. Where in doubt they differ, which costs a
run and never mixes two set-ups.
"""

import argparse
import dataclasses
import dis
import functools
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ..trainers.rows import is_of_datasets
from .rows import checksum_of_rows

if TYPE_CHECKING:
    from transformers import Trainer

_MAX_DEPTH = 12
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# What decides where results go, or how they are shown.
_IDLE_ARGUMENTS = ("output_dir", "run_name", "hub_", "push_to_hub", "report_to", "disable_tqdm", "log_", "logging_dir")
_APART = {"args", "model", "model_wrapped", "model_init", "train_dataset", "eval_dataset"}
_RUNNING_STATE = {"accelerator", "callback_handler", "control", "state", "gather_function", "hub_model_id"}


def fingerprint(trainer: "Trainer", test: object, options: Mapping[str, object] | None) -> dict[str, str]:
    """A checksum for each part of the set-up, by the name that a message gives it. A stock run has no `options`."""
    from .. import __version__

    arguments = {name: value for name, value in trainer.args.to_dict().items() if not name.startswith(_IDLE_ARGUMENTS)}
    own = {name: value for name, value in _public(trainer).items() if name not in _APART | _RUNNING_STATE}
    callbacks = [callback for callback in trainer.callback_handler.callbacks if not _only_shows_progress(callback)]
    parts = {
        "model": trainer.model,
        "training arguments": (arguments, trainer.args.device.type, trainer.args.n_gpu),
        "training set": _data(trainer.train_dataset),
        "evaluation set": _data(trainer.eval_dataset),
        "test set": _data(test),
        "trainer": (type(trainer), {name: _opened(value) for name, value in own.items()}),
        "callbacks": [_opened(callback) for callback in callbacks],
        "steering options": options and {**options, "held_out": _data(options.get("held_out"))},
        "library versions": (__version__, str(torch.__version__), transformers.__version__),
    }
    return {name: _checksum(part) for name, part in parts.items()}


def _checksum(value: object) -> str:
    digest = hashlib.sha256()
    for piece in _describe(value, ()):
        digest.update(ascii(piece).encode() if isinstance(piece, str) else piece.data)
    return digest.hexdigest()[:32]


def _data(dataset: Any) -> object:
    if dataset is None:
        return None
    if isinstance(dataset, Mapping):
        return {name: _data(part) for name, part in dataset.items()}
    if is_of_datasets(dataset):  # its format has any transform, which the stored rows do not show
        return checksum_of_rows(dataset), dataset.format
    return checksum_of_rows(dataset)


def _only_shows_progress(callback: object) -> bool:
    return type(callback).__name__ in ("PrinterCallback", "ProgressCallback", "NotebookProgressCallback")


def _public(value: object) -> dict[str, object]:
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def _opened(value: object) -> object:
    """A part of the trainer with its settings, such as a collator or an optimiser, even if a library made it."""
    if isinstance(value, torch.optim.Optimizer):
        groups = [{**group, "params": [tuple(p.shape) for p in group["params"]]} for group in value.param_groups]
        return type(value), groups
    is_plain = isinstance(value, nn.Module | FunctionType | MethodType | functools.partial | type | Enum | Tensor)
    if is_plain or not _public(value) or hasattr(value, "get_vocab"):
        return value
    return type(value), _public(value)


def _is_installed(owner: object) -> bool:
    """Whether a class or a function comes from a library, and not from the user's own code."""
    name = getattr(owner, "__module__", None) or "builtins"
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and (name.partition(".")[0] in sys.stdlib_module_names or path.startswith(_INSTALLED))


def _describe(value: Any, parents: tuple[int, ...]) -> Iterator[str | np.ndarray]:
    """Pieces that differ whenever the value does, and are the same in another process."""
    if value is None or isinstance(value, str | bytes | int | float | Enum | PurePath | np.generic):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield f"{value.dtype} {tuple(value.shape)} {value.requires_grad}"
        if not value.is_meta and value.layout == torch.strided:
            yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
        yield f"{value.dtype} {value.shape}"
        yield np.frombuffer(value.tobytes(), np.uint8)
    elif id(value) not in parents and len(parents) < _MAX_DEPTH:
        yield f"({type(value).__qualname__}"
        for part in _parts(value):
            yield from _describe(part, (*parents, id(value)))
        yield ")"


def _parts(value: Any) -> list[object]:
    """What a container, a piece of code or any other object consists of."""
    if isinstance(value, Mapping):
        return [part for name in sorted(value, key=str) for part in (name, value[name])]
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, type | FunctionType | MethodType | CodeType | functools.partial):
        return _parts_of_code(value)
    if isinstance(value, nn.Module):
        return _parts_of_model(value)
    if isinstance(value, transformers.PreTrainedConfig):
        return [value.to_dict()]
    if inspect.ismodule(value):
        return [value.__name__]
    if hasattr(value, "get_vocab"):
        settings = ("padding_side", "truncation_side", "model_max_length", "special_tokens_map", "chat_template")
        return [value.get_vocab(), [getattr(value, name, None) for name in settings]]
    if not _is_installed(type(value)):
        return [type(value), getattr(value, "__dict__", None)]
    if dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace | SimpleNamespace):
        return [_public(value)]
    shown = repr(value)
    return [] if " at 0x" in shown else [shown]


def _parts_of_model(model: nn.Module) -> list[object]:
    modules = dict(model.named_modules())
    settings = {
        name: {key: value for key, value in _public(module).items() if key not in ("training", "config")}
        for name, module in modules.items()
    }
    configs = {id(config): config for module in modules.values() if (config := vars(module).get("config")) is not None}
    classes = list(dict.fromkeys(type(module) for module in modules.values()))
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return [classes, list(configs.values()), settings, tensors]


def _parts_of_code(code: Any) -> list[object]:
    """A library's function or class is known by its name. The user's is known by its code and by all that it names."""
    if isinstance(code, functools.partial):
        return [code.func, code.args, code.keywords]
    if isinstance(code, MethodType):
        return [code.__func__, code.__self__]
    if isinstance(code, CodeType):
        return [code.co_code, code.co_consts, code.co_names]
    if _is_installed(code):
        return [code.__module__, code.__qualname__]
    if isinstance(code, type):
        members = {name: getattr(member, "__func__", member) for name, member in vars(code).items()}
        own = {name: member for name, member in members.items() if callable(member) or not name.startswith("_")}
        return [code.__bases__, own]
    named = {name: code.__globals__[name] for name in _names_in(code.__code__) if name in code.__globals__}
    return [code.__code__, code.__defaults__, code.__kwdefaults__, inspect.getclosurevars(code).nonlocals, named]


def _names_in(code: CodeType) -> set[str]:
    """The global names that the code reads, in its inner functions too."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own.union(*inner)
