"""Format version 3, whose dropaut.safetensors has a checksum of the folded weights alone."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from safetensors.torch import save
from torch import Tensor


def folded_checksum(state: Mapping[str, Tensor], keys: Iterable[str]) -> str:
    return hashlib.sha256(save({key: state[key].to("cpu", torch.float32).contiguous() for key in keys})).hexdigest()
