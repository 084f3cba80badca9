"""Telling a pretrained model from a new one, by its weights.

A name says little: a new model may have a pretrained one's config, and `load_state_dict` leaves no name at all.
"""

import torch
from torch import Tensor, nn

from ..sites.modules import is_weighted, walk

_SAMPLED = 12  # layers of each sort
_SIDES = (16, 256)  # the least and the most rows or columns of a matrix that is looked at
_LEAST_SPREAD = 0.005  # of a trained norm's gains, which all start equal
_LEAST_SPIKE = 1.3  # a trained matrix's largest singular value, over that of random entries


@torch.no_grad()
def is_pretrained(model: nn.Module) -> bool:
    """Whether any part of the model has been trained. If no weight can be read, a name to load it by decides."""
    modules = [module for _, module in walk(model)]
    gains = [gain for gain in _weights([m for m in modules if "Norm" in type(m).__name__]) if gain.numel() > 1]
    matrices = [weight.flatten(1) for weight in _weights(list(filter(is_weighted, modules))) if weight.ndim > 1]
    if not (gains or matrices):
        return any(getattr(module, "name_or_path", "") for module in modules)
    return any(gain.float().std() > _LEAST_SPREAD for gain in gains) or any(map(_has_spike, matrices))


def _weights(modules: list[nn.Module]) -> list[Tensor]:
    """This process's part of some of their weights, where those are plain numbers."""
    weights = []
    for module in modules[:: max(1, len(modules) // _SAMPLED)]:
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        weight = getattr(weight, "to_local", lambda weight=weight: weight)()
        if type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point() and not weight.is_meta:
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
