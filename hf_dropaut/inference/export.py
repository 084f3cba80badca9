"""Folding scale vectors into their neighbours' weights, to leave a stock model."""

import copy
from typing import TypeVar

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn

from ..batches import unwrap
from ..errors import DropAutError
from ..layers import AutoDropout, named_layers
from ..patching.attach import uninstall
from ..patching.classes import become_stock
from ..patching.folding import CannotFoldError, products_of
from .scale_sites import owner_of

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def export_plain(model: Model) -> Model:
    """A copy of `model` in its stock class, without AD networks. It loads anywhere.

    It predicts the same, except that it reads all tokens where `model` skips some.
    """
    if hasattr(model, "merge_and_unload"):
        raise DropAutError("This model has PEFT adapters. Call export_plain(model.merge_and_unload()).")
    for name, layer in named_layers(model).items():
        if layer.adapts_at_inference:
            raise CannotFoldError(
                f"Site {name!r} has scaling='test': its input-dependent gate cannot be folded into fixed weights.",
                "train with scaling='train'",
            )
    plain = extract_model_from_parallel(copy.deepcopy(unwrap(model)), keep_fp32_wrapper=False)
    for name, layer in named_layers(plain).items():
        if layer.scaled:
            for tensor, factor in products_of(plain, owner_of(plain, layer), name, layer):
                tensor.copy_(tensor * factor.to(tensor.device))
    uninstall(plain)
    for path, layer in list(plain.named_modules(remove_duplicate=False)):
        if isinstance(layer, AutoDropout):  # it was placed by hand
            plain.set_submodule(path, nn.Dropout(layer.rate).train(layer.training))
    become_stock(plain)
    return plain
