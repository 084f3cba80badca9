"""Telling whether a folder still holds the weights that something was fitted to, or scored on."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_NAME

LEDGER = ".hf_dropaut.json"  # each file that a command wrote into a folder, with the hashes that it may have
WEIGHT_FILES = (SAFE_WEIGHTS_NAME, "model-*-of-*.safetensors", ADAPTER_SAFE_WEIGHTS_NAME)


def weights_checksum(folder: Path) -> str:
    """Hash the values of the saved tensors. Their names and their shards, which a new save may change, play no part."""
    digests = []
    for path in _weight_files(folder):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                digests.append(_digest(file.get_tensor(key)))
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def content_checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, Any]) -> str:
    """Hash the metadata, and each tensor's name, type, shape and values."""
    described = {key: [str(tensor.dtype), tensor.shape, _digest(tensor).hex()] for key, tensor in tensors.items()}
    return hashlib.sha256(json.dumps([metadata, described], sort_keys=True).encode()).hexdigest()


def folded_checksum(state: Mapping[str, torch.Tensor], keys: Iterable[str]) -> str:
    """Hash only the weights that a vector was folded into, as the dropaut.safetensors of format 3 does."""
    return hashlib.sha256(save({key: state[key].to("cpu", torch.float32).contiguous() for key in keys})).hexdigest()


def _digest(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).digest()


def has_same_weights(folder: Path, checksum: str | None) -> bool | None:
    """Compare the weights with `checksum`, or without one with the folder's ledger. None if neither can tell."""
    if checksum is not None:
        return weights_checksum(folder) == checksum
    ledger = read_ledger(folder) or {}
    if not ledger.get(SAFE_WEIGHTS_NAME):
        return None
    paths = _weight_files(folder)
    return bool(paths) and all(file_hash(path) in ledger.get(path.name, ()) for path in paths)


def read_ledger(folder: Path) -> dict[str, list[str]] | None:
    """Return the ledger's entries for files inside the folder, or None if it is absent or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, AttributeError):
        listed = json.loads((folder / LEDGER).read_bytes()).items()
        return {name: hashes for name, hashes in listed if not (Path(name).anchor or ".." in Path(name).parts)}
    return None


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    """Those that Transformers reads: the whole file or else its shards, and any adapter."""
    whole, shards, adapter = (list(folder.glob(pattern)) for pattern in WEIGHT_FILES)
    return [*(whole or shards), *adapter]
