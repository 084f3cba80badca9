"""Which weights a scale vector can be multiplied into, so that a stock model predicts the same."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from ..errors import DropAutError
from ..layers import AutoDropout
from ..sites.modules import lookup, output_axis


class CannotFoldError(DropAutError):
    """No stock model predicts what this one does."""

    def __init__(self, cause: str, alternative: str) -> None:
        super().__init__(f"{cause} Share the patched model (`hf-dropaut push --patched`), or {alternative}.")
        self.cause = cause


def products_of(
    model: nn.Module, owner: nn.Module | None, name: str, layer: AutoDropout
) -> list[tuple[Tensor, Tensor]]:
    """Weights, each with its factor, that together do what the site's vector does.

    A sink is the only reader of the site, and sources lie before any residual sum, so either choice is exact.
    The site's paths are relative to `owner`.
    """
    site = layer.site
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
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
