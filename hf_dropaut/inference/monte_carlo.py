"""Monte Carlo dropout: averaging the predictions of sampled sub-networks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.special import entr

from ..batches import class_scores, eval_mode, logits_of, run, to_device, unwrap
from ..errors import DropAutError, check_choice
from ..layers import named_layers
from ..sites.site import SCALE_ONLY

_STOCK_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


@dataclass(frozen=True)
class MCPrediction:
    """Class probabilities, with two uncertainties in nats for each prediction.

    `predictive_entropy` is that of `probabilities`. `mutual_information` is the part of the uncertainty that comes
    from the samples disagreeing; it is defined by their arithmetic mean, whichever mean was asked for.
    """

    probabilities: Tensor
    predictive_entropy: Tensor
    mutual_information: Tensor


@torch.no_grad()
def mc_predict(model: nn.Module, batch: Any, *, samples: int = 32, mean: str = "arithmetic") -> MCPrediction:
    """Average `samples` passes with dropout on and all else in eval mode. Memory does not grow with `samples`.

    Sampling replaces weight scaling, so scale vectors play no part. An unpatched model samples its `nn.Dropout`s.
    """
    check_choice("mean", mean, ("arithmetic", "geometric"))
    if not isinstance(samples, int) or samples < 1:
        raise DropAutError(f"samples={samples!r}: use a whole number, 1 or more.")
    model = unwrap(model)
    batch = to_device(model, batch)
    sums: list[Any] = [0.0, 0.0, 0.0]
    with eval_mode(model):
        for site in _sampled_modules(model):
            site.training = True
        for _ in range(samples):
            log_p = class_scores(logits_of(run(model, batch)[0])).log_softmax(-1)
            p = log_p.exp()
            sums = [total + value for total, value in zip(sums, (p, log_p, entr(p).sum(-1)), strict=True)]
    mean_p, mean_log_p, mean_entropy = (total / samples for total in sums)
    probabilities = mean_p if mean == "arithmetic" else mean_log_p.softmax(-1)
    return MCPrediction(probabilities, entr(probabilities).sum(-1), (entr(mean_p).sum(-1) - mean_entropy).clamp_min(0))


def _sampled_modules(model: nn.Module) -> list[nn.Module]:
    layers = list(named_layers(model).values())
    if not all(layer.site and layer.site.role == SCALE_ONLY for layer in layers):
        return list(layers)
    stock = [module for module in model.modules() if isinstance(module, _STOCK_DROPOUT)]
    if not layers and not stock:
        raise DropAutError(f"{type(model).__name__} has no dropout to sample. Patch it and train it first.")
    return [*layers, *stock]
