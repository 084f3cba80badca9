"""The loss of candidate scale vectors: by running the model, or from cached features when only the head is fitted."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..batches import class_scores, labelled_rows, logits_of, run
from ..layers import AutoDropout
from .scale_sites import owner_of

MAX_CACHE_BYTES = 1 << 30  # for each of training and validation; past it, a uniform random sample is kept
_BATCH_VALUES = 1 << 20  # the most features or logits in one batch of cached rows


class ModelObjective:
    """Runs the whole model on every pass."""

    def __init__(self, model: nn.Module, layers: Sequence[AutoDropout], read: Callable[[], Iterable[Any]]) -> None:
        self.model = model
        self.layers = layers
        self.read = read

    def batches(self, *, for_training: bool) -> Iterable[Any]:
        return self.read()

    def predict(self, batch: Any, vectors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        def scale(vector: Tensor, layer: AutoDropout, args: Any, output: Tensor) -> Tensor:
            return layer.apply_scale(output, vector)

        with ExitStack() as hooks:
            for layer, vector in zip(self.layers, vectors, strict=True):
                hooks.enter_context(layer.register_forward_hook(partial(scale, vector)))
            output, labels = run(self.model, batch)
        return labelled_rows(self.model, class_scores(logits_of(output)), labels)


class CachedObjective:
    """Runs the backbone once, and only the classifier on every pass.

    A training pass takes `steps` steps, unless that makes them smaller than the loader's batches.
    """

    def __init__(self, model: nn.Module, head: "Head", loader: Iterable[Any], steps: int | None = None) -> None:
        self.head = head
        self.batch_size = 1
        self.generator = torch.Generator().manual_seed(0)
        # Two buffers grow in place. A small tensor for each batch would pin the heap between freed logits.
        features = torch.empty(0, head.weight.shape[1])
        labels = torch.empty(0, dtype=torch.long)
        share, count = 1.0, 0
        for batch in loader:
            new_features, new_labels = labelled_rows(model, *head.read(batch)[1:])
            self.batch_size = max(self.batch_size, len(new_labels))
            kept = self._sample(len(new_labels), share)
            end = count + len(kept)
            if end > len(labels):
                features.resize_(2 * end, features.shape[1])
                labels.resize_(2 * end)
            features[count:end], labels[count:end] = new_features.cpu()[kept], new_labels.cpu()[kept]
            count = end
            while features[:count].nbytes > MAX_CACHE_BYTES:
                kept = self._sample(count, 0.8)
                share, count = 0.8 * share, len(kept)
                features[:count], labels[:count] = features[kept], labels[kept]
        self.device = head.weight.device
        self.features = features[:count].to(self.device)
        self.labels = labels[:count].to(self.device)
        self.largest_batch = max(_BATCH_VALUES // max(head.weight.shape), 1)
        if steps is not None:
            self.batch_size = max(self.batch_size, min(len(self.labels) // steps, self.largest_batch))

    def batches(self, *, for_training: bool) -> Iterable[Tensor]:
        """Each batch is a tensor of row numbers."""
        if for_training:
            order = torch.randperm(len(self.labels), generator=self.generator).to(self.device)
            return order.tensor_split(max(len(order) // self.batch_size, 1))  # a short last batch would be a noisy step
        return torch.arange(len(self.labels), device=self.device).split(self.largest_batch)

    def predict(self, batch: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        (vector,) = vectors
        return class_scores(self.head.classify(self.features[batch] * vector.to(self.device))), self.labels[batch]

    def _sample(self, rows: int, share: float) -> Tensor:
        return (torch.rand(rows, generator=self.generator) < share).nonzero()[:, 0]


# Either gives `batches` for one pass, and `predict`s a batch's logits (n, classes) and labels (n,) under any vectors.
Objective = ModelObjective | CachedObjective


class Head:
    """A model's linear classifier, with its weights as they were when this was made."""

    def __init__(self, model: nn.Module, classifier: nn.Linear) -> None:
        self.model = model
        self.classifier = classifier
        self.weight = classifier.weight.detach().to(torch.float32, copy=True)
        self.bias = None if classifier.bias is None else classifier.bias.detach().to(torch.float32, copy=True)

    @classmethod
    def after(cls, layers: Sequence[AutoDropout], model: nn.Module, example: Any) -> Self | None:
        """The classifier, if `layers` are just the one at its input and its output is the model's logits."""
        site = layers[0].site
        if len(layers) == 1 and site.head and site.sink is not None and (owner := owner_of(model, layers[0])):
            classifier = owner.get_submodule(site.sink)
            if type(classifier) is nn.Linear and (head := cls(model, classifier)).read(example)[0]:
                return head
        return None

    def classify(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features.float(), self.weight, self.bias)

    def read(self, batch: Any) -> tuple[bool, Tensor, Tensor | None]:
        """Whether the model's logits are the classifier's output and nothing more, its input, and the labels."""
        seen: list[tuple[Tensor, Tensor]] = []
        with torch.no_grad(), self.classifier.register_forward_hook(lambda _, args, out: seen.append((args[0], out))):
            output, labels = run(self.model, batch)
        logits, (features, scores) = logits_of(output).float(), seen[-1]
        if scores.ndim == 3 and scores[:, 0].shape == logits.shape:  # GPT-2 classifies every token, then picks one
            picked = torch.arange(len(scores)), (scores - logits[:, None]).abs().sum(-1).argmin(1)
            features, scores = features[picked], scores[picked]
        return len(seen) == 1 and torch.equal(scores.float(), logits), features, labels
