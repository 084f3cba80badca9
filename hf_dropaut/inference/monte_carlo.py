"""Monte Carlo dropout: averaging the predictions of sampled sub-networks."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.special import entr

from ..batches import class_scores, eval_mode, logits_of, run, to_device, unwrap
from ..errors import DropAutError, check_choice
from ..layers import named_layers
from ..sites.site import SCALE_ONLY
from ..sites.twin import twins_of

_STOCK_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_in_place = threading.RLock()


class NoDropoutError(DropAutError):
    """The model has nothing to sample."""


@dataclass(frozen=True)
class MCPrediction:
    """Class probabilities, with two uncertainties in nats for each prediction.

    `predictive_entropy` is that of `probabilities`. `mutual_information` is the part of the uncertainty that comes
    from the samples disagreeing; it is defined by their arithmetic mean, whichever mean was asked for.
    For a multi-label model each label has its own probability, and the uncertainties are sums over the labels.
    """

    probabilities: Tensor
    predictive_entropy: Tensor
    mutual_information: Tensor


@torch.no_grad()
def mc_predict(model: nn.Module, batch: Any, *, samples: int = 32, mean: str = "arithmetic") -> MCPrediction:
    """Average `samples` passes with dropout on and all else in eval mode. Memory does not grow with `samples`.

    Sampling replaces weight scaling, so scale vectors play no part. An unpatched model samples its own dropout.
    Other threads may go on calling the model: its own modules keep their modes.
    """
    check_choice("mean", mean, ("arithmetic", "geometric"))
    problem = getattr(getattr(unwrap(model), "config", None), "problem_type", None)
    if problem == "regression":
        raise DropAutError(
            "A regression model has no class probabilities. `hf-dropaut predict --samples` gives its spread."
        )
    is_multi_label, sums = problem == "multi_label_classification", list[Tensor]()
    for logits in sampled_logits(model, batch, samples):
        log_p = class_scores(logits[..., None] if is_multi_label else logits).log_softmax(-1)
        values = (log_p.exp(), log_p, entr(log_p.exp()).sum(-1))
        sums = [total + value for total, value in zip(sums, values, strict=True)] if sums else list(values)
    mean_p, mean_log_p, mean_entropy = (total / samples for total in sums)
    probabilities = mean_p if mean == "arithmetic" else mean_log_p.softmax(-1)
    entropy, information = entr(probabilities).sum(-1), (entr(mean_p).sum(-1) - mean_entropy).clamp_min(0)
    if is_multi_label:
        return MCPrediction(probabilities[..., 1], entropy.sum(-1), information.sum(-1))
    return MCPrediction(probabilities, entropy, information)


@torch.no_grad()
def sampled_logits(model: nn.Module, batch: Any, samples: int) -> Iterator[Tensor]:
    if not isinstance(samples, int) or samples < 1:
        raise DropAutError(f"samples={samples!r}: use a whole number, 1 or more.")
    batch, first = to_device(model, batch), None
    with _with_dropout_on(unwrap(model)) as sampler:
        for index in range(samples):
            logits = logits_of(run(sampler, batch)[0])
            mark = logits.float().abs().sum(-1)
            first = mark if first is None else first
            if 0 < index == samples - 1 and not logits.is_meta and torch.equal(first, mark):
                warnings.warn("The samples do not differ: this model's dropout has a rate of 0.", stacklevel=3)
            yield logits


@contextmanager
def _with_dropout_on(model: nn.Module) -> Iterator[nn.Module]:
    """Give a twin of the model with dropout on and all else in eval mode. One that can have no twin is switched."""
    sampled = set(_sampled_modules(model))
    if twins := twins_of(model):
        for module, twin in twins.items():
            twin.training = module in sampled
        yield twins[model]
        return
    with _in_place, eval_mode(model):
        for module in sampled:
            module.training = True
        yield model


def _sampled_modules(model: nn.Module) -> list[nn.Module]:
    elements = named_layers(model).values()
    if not all(layer.site and layer.site.role == SCALE_ONLY for layer in elements):
        return list(elements)
    stock = [module for module in model.modules() if _drops(module)]
    if not elements and not stock:
        raise NoDropoutError(f"{type(model).__name__} has no dropout to sample. Patch it and train it first.")
    return [*elements, *stock]


def _drops(module: nn.Module) -> bool:
    """A dropout module, or one that passes its own mode and a rate to a function, as fused attention does."""
    has_rate = any("dropout" in name and type(value) is float and value > 0 for name, value in vars(module).items())
    has_child = any(isinstance(child, nn.Dropout) and child.p > 0 for child in module.children())
    return isinstance(module, _STOCK_DROPOUT) or has_rate or (has_child and "Attention" in type(module).__name__)
