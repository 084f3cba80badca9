"""What a classifier's or regressor's outputs mean: how far two passes differ, and how well one does."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

CLASSES, LABELS, VALUES = "classes", "labels", "values"
_SAME_VALUE = 0.25  # standard deviations of the outputs, within which two values count as one answer


@dataclass(frozen=True)
class Answers:
    """Reads logits of shape (rows, outputs). A row has one of some classes, any of some labels, or values."""

    kind: str

    @classmethod
    def of(cls, model: nn.Module, outputs: int) -> Self:
        """By the rule with which Transformers chooses a loss."""
        classifier = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
        problem = None if classifier is None else getattr(classifier.config, "problem_type", None)
        if problem == "multi_label_classification":
            return cls(LABELS)
        return cls(VALUES if problem == "regression" or outputs == 1 else CLASSES)

    @property
    def score_name(self) -> str:
        return "mean squared error" if self.kind == VALUES else "accuracy"

    def conviction(self, logits: Tensor) -> Tensor:
        """A sum whose gradient shows what the model's own answers rest on. Unlike a loss's, it never vanishes."""
        logits = logits.float()
        if self.kind != CLASSES:
            return (logits * torch.randn_like(logits).sign()).sum()
        best, place = logits.max(-1, keepdim=True)
        return (best[:, 0] - logits.scatter(-1, place, -torch.inf).logsumexp(-1)).sum()

    def agree(self, full: Tensor, skipping: Tensor) -> Tensor:
        """(rows,): whether both give the same answer."""
        if self.kind == CLASSES:
            return full.argmax(-1) == skipping.argmax(-1)
        if self.kind == LABELS:
            return ((full > 0) == (skipping > 0)).all(-1)
        return ((full - skipping).abs() <= _SAME_VALUE * full.std(0, correction=0)).all(-1)

    def change(self, full: Tensor, skipping: Tensor) -> Tensor:
        """(rows,): half for a changed answer, and half for the probability that moves, which is far less noisy."""
        if self.kind == CLASSES:
            moved = (full.softmax(-1) - skipping.softmax(-1)).abs().sum(-1) / 2
        elif self.kind == LABELS:
            moved = (full.sigmoid() - skipping.sigmoid()).abs().amax(-1)
        else:
            moved = ((full - skipping).abs() / (2 * full.std(0, correction=0)).clamp(min=1e-12)).amax(-1).clamp(max=1)
        return (moved + ~self.agree(full, skipping)).nan_to_num(2.0) / 2

    def score(self, logits: Tensor, labels: Tensor | None) -> float | None:
        """None if the labels are not of the kind that the outputs predict."""
        if labels is None:
            return None
        if self.kind == CLASSES:
            is_usable = labels.numel() == len(logits) and not labels.is_floating_point() and (labels >= 0).any()
            labels = labels.flatten()
            return float((logits.argmax(-1) == labels)[labels >= 0].double().mean()) if is_usable else None
        if labels.numel() != logits.numel():
            return None
        labels = labels.view_as(logits)
        values = (logits > 0) == (labels > 0.5) if self.kind == LABELS else (logits - labels).square()
        return float(values.double().mean())
