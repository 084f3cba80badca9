"""Trying other weights in a model, and taking them out again unless they are better."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

Measure = TypeVar("Measure")


def try_weights(
    parameters: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    measure: Callable[[], Measure],
    is_better: Callable[[Measure, Measure], bool],
) -> tuple[Measure, Measure, bool]:
    """Return the measure before and after, and whether the `parameters` now hold the `weights`."""
    earlier = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}
    before = measure()
    is_kept = False
    try:
        assign(parameters, weights)
        after = measure()
        is_kept = is_better(before, after)
    finally:
        if not is_kept:
            assign(parameters, earlier)
    return before, after, is_kept


@torch.no_grad()
def assign(parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(weights[name])
    torch.clear_autocast_cache()  # or a user's autocast block would go on with its casts of the old weights
