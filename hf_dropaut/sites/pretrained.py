"""Telling a pretrained model from a new one, by its weights.

A name says little: a new model may have a pretrained one's config, and `load_state_dict` leaves no name at all.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .. import processes
from .modules import is_weighted, walk

_SAMPLED = 16  # layers of each sort
_SIDES = (16, 256)  # the least and the most rows or columns of a matrix that is looked at
_LEAST_SPREAD = 0.005  # of a trained norm's gains, which all start equal
_LEAST_SPIKE = 1.2  # a trained matrix's largest singular value, over that of random entries


def is_pretrained(model: nn.Module) -> bool:
    """Whether any part of the model has been trained. Call it in all processes: only one may hold the weights."""
    return any(processes.gathered(_looks_trained(model)))


@torch.no_grad()
def _looks_trained(model: nn.Module) -> bool:
    """Quantised or sharded matrices cannot be read. Then the norms tell, or else a name that it was loaded by."""
    modules = [module for _, module in walk(model)]
    layers = list(filter(is_weighted, modules))
    matrices = [weight.flatten(1) for weight in _weights(layers) if weight.ndim > 1]
    if any(map(_has_spike, matrices)):
        return True
    norms = [module for module in modules if "Norm" in type(module).__name__]
    gains = [gain for gain in _weights(norms) if gain.numel() > 1]
    has_moved_norms = any(gain.float().std() > _LEAST_SPREAD for gain in gains)
    has_name = any(getattr(module, "name_or_path", "") for module in modules)
    if 2 * len(matrices) > min(len(layers), _SAMPLED):
        return has_moved_norms and has_name
    return has_moved_norms if gains else has_name


def _weights(modules: list[nn.Module]) -> list[Tensor]:
    """This process's part of some of their weights, where those are plain numbers."""
    weights = []
    count = min(len(modules), _SAMPLED)
    for module in (modules[index * len(modules) // count] for index in range(count)):
        weight: Any = dict(module.named_parameters(recurse=False)).get("weight")
        if hasattr(weight, "to_local"):
            weight = weight.to_local()
        is_plain = type(weight) in (Tensor, nn.Parameter) and not weight.is_meta
        if is_plain and weight.is_floating_point() and weight.element_size() > 1:
            weights.append(weight)
    return weights


def _has_spike(matrix: Tensor) -> bool:
    """Independent entries give no singular value much over std * (sqrt(m) + sqrt(n)) (Marchenko and Pastur 1967)."""
    least, most = _SIDES
    if min(matrix.shape) < least:
        return False
    block = matrix[:most, :most].to("cpu", torch.float32).nan_to_num()
    block = block - block.mean()
    edge = block.std() * (block.shape[0] ** 0.5 + block.shape[1] ** 0.5)
    return bool(edge > 1e-6 and torch.linalg.matrix_norm(block, 2) > _LEAST_SPIKE * edge)
