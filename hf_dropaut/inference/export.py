"""Folding scale vectors into their neighbours' weights, to leave a stock model."""

import copy
from collections import Counter
from typing import Any, TypeVar

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

from ..batches import unwrap
from ..errors import DropAutError
from ..layers import AutoDropout, named_layers
from ..patching.attach import uninstall
from ..patching.classes import become_stock
from ..sites.modules import lookup, output_axis
from .scale_sites import owner_of

Model = TypeVar("Model", bound=nn.Module)


class CannotFoldError(DropAutError):
    """No stock model predicts what this one does."""

    def __init__(self, cause: str, alternative: str) -> None:
        super().__init__(f"{cause} Share the patched model (`hf-dropaut push --patched`), or {alternative}.")
        self.cause = cause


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
    uses = Counter(id(parameter) for _, parameter in plain.named_parameters(remove_duplicate=False))
    for name, layer in named_layers(plain).items():
        if layer.scaled:
            for tensor, factor in _products(plain, name, layer, uses):
                tensor.copy_(tensor * factor.to(tensor.device))
    uninstall(plain)
    for path, layer in list(plain.named_modules(remove_duplicate=False)):
        if isinstance(layer, AutoDropout):  # it was placed by hand
            plain.set_submodule(path, nn.Dropout(layer.rate).train(layer.training))
    become_stock(plain)
    return plain


def _products(model: nn.Module, name: str, layer: AutoDropout, uses: Counter[int]) -> list[tuple[Tensor, Tensor]]:
    """Weights, each with its factor, that together do what the site's vector does.

    A sink is the only reader of the site, and sources lie before any residual sum, so either choice is exact.
    """
    site = layer.site
    owner = owner_of(model, layer)
    choices = []
    if owner is not None and site.sink is not None:
        choices.append([_input_product(lookup(owner, site.sink), layer.scale)])
    if owner is not None and site.source:
        choices.append([pair for path in site.source for pair in _output_products(lookup(owner, path), layer.scale)])
    for products in choices:
        if all(uses[id(tensor)] == 1 and tensor.is_floating_point() for tensor, _ in products):
            return products
    cause = "the weights beside it are tied or quantised" if choices else "no linear layer is known to lie beside it"
    raise CannotFoldError(f"The scale vector at site {name!r} cannot be folded: {cause}.", "fit vectors at other sites")


def _input_product(reader: Any, vector: Tensor) -> tuple[Tensor, Tensor]:
    weight = reader.weight  # (out, in / groups, ...)
    groups = getattr(reader, "groups", 1)
    factor = vector.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
    return weight, factor.view(*factor.shape, *[1] * (weight.ndim - 2))


def _output_products(writer: Any, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
    if isinstance(writer, Tensor):
        return [(writer, vector)]
    trailing = writer.weight.ndim - 1 - output_axis(writer)
    bias = getattr(writer, "bias", None)
    return [(writer.weight, vector.view(-1, *[1] * trailing)), *([] if bias is None else [(bias, vector)])]
