"""Concrete Dropout (Gal, Hron and Kendall, 2017) at the same sites, from the `concretedropout` package."""

from types import SimpleNamespace
from typing import Any

import torch
from concretedropout.pytorch import ConcreteLinearDropout, get_dropout_regularizer, get_weight_regularizer
from torch import Tensor, nn

from hf_dropaut.layers import AutoDropout, named_layers
from hf_dropaut.sites.modules import lookup

from ..data.batching import Batch
from ..training.loop import TrainingLoop


class _ConcreteSite(AutoDropout):
    """Stands in for a fixed layer. The package's regularisers get their default length scale and precision."""

    def __init__(self, fixed: AutoDropout, examples: int, weight: Tensor) -> None:
        super().__init__(fixed.width, fixed.settings, fixed.dim)
        self.site, self.neighbour = fixed.site, SimpleNamespace(weight=weight)
        self.concrete = ConcreteLinearDropout(
            weight_regularizer=get_weight_regularizer(examples),
            dropout_regularizer=get_dropout_regularizer(examples, cross_entropy_loss=True),
        )

    def _drop(self, x: Tensor) -> Tensor:
        self.level.copy_(self.concrete.p_logit.detach())  # so that its rate is reported
        self.concrete.p = self.concrete.p_logit.sigmoid()
        with torch.device(x.device):
            return self.concrete.spatial_concrete_dropout(x.to(torch.float32, copy=True)).to(x.dtype)  # it mutates

    def penalty(self) -> Tensor:
        self.concrete.p = self.concrete.p_logit.sigmoid()
        return self.concrete.get_regularization(torch.empty(0, self.width), self.neighbour)


class ConcreteLoop(TrainingLoop):
    """The training loop, with every site's rate learned by gradient and the package's penalty in the loss."""

    def __init__(self, accelerator: Any, model: Any, data: Any, *args: Any) -> None:
        paths = {layer: path for path, layer in model.named_modules()}
        self.sites = []
        for layer in named_layers(model).values():
            beside = layer.site.sink or next(iter(layer.site.source[::-1]), None)
            neighbour = lookup(model, beside) if beside else torch.zeros(())
            self.sites.append(_ConcreteSite(layer, len(data.train.labels), getattr(neighbour, "weight", neighbour)))
            model.set_submodule(paths[layer], self.sites[-1])
        super().__init__(accelerator, model, data, *args)

    def _loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return super()._loss(model, batch) + sum(site.penalty() for site in self.sites)
