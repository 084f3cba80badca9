"""Storing the tensors of the methods' states: as files in a checkpoint, or as text inside a state."""

import base64
from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

from ..files import atomic_write
from .migrations import upgrade_tensors

Tensors = dict[str, Tensor]


def to_text(tensors: Tensors) -> str:
    return base64.b64encode(save(tensors)).decode()


def from_text(text: str) -> Tensors:
    return load(base64.b64decode(text))


def save_tensors(checkpoint: Path, by_method: Mapping[str, Tensors]) -> None:
    for name, tensors in by_method.items():
        checkpoint.mkdir(parents=True, exist_ok=True)
        with atomic_write(_file_of(checkpoint, name)) as draft:
            save_file(tensors, draft)


def load_tensors(checkpoint: Path, method: str) -> Tensors:
    """Copies, so that the file is not kept mapped. Empty if the method stored none."""
    path = _file_of(checkpoint, method)
    if not path.is_file():
        return {}
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return upgrade_tensors(tensors, file.metadata())


def _file_of(checkpoint: Path, method: str) -> Path:
    return checkpoint / f"hf_dropaut_{method}.safetensors"
