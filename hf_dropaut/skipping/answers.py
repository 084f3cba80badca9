"""What a user reads from a model's outputs, and how far two passes differ in it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from .families import classifier_in

_SAME_VALUE = 0.25  # standard deviations of the outputs, within which two values count as one answer
_TIED = 0.01  # of the range of a list's scores, within which two rows may change places
LIST_LENGTH = 8  # consecutive rows that are ranked together, as a reranker's passages for one query are


@dataclass(frozen=True)
class Answers:
    """The ways in which logits of shape (rows, outputs) may be read. An answer is the same if it is in all of them."""

    top: bool  # as the class with the highest logit
    signs: bool  # as the set of labels whose logits are positive
    values: bool  # as numbers
    order: bool  # as scores that rank the rows
    names: tuple[str, ...]  # of the outputs

    @classmethod
    def of(cls, model: nn.Module, logits: Tensor, labels: Tensor | None) -> Self:
        """By the config's `problem_type`, or else the labels. Failing both, all readings that the logits allow."""
        config = getattr(classifier_in(model), "config", None)
        outputs = logits.shape[1]
        names = tuple(str(getattr(config, "id2label", {}).get(index, index)) for index in range(outputs))
        problem = getattr(config, "problem_type", None) or _problem_of(logits, labels)
        is_values, is_labels = problem == "regression", problem == "multi_label_classification"
        if outputs == 1:
            return cls(top=False, signs=not is_values, values=not is_labels, order=True, names=names)
        signs = is_labels or (problem is None and not _is_softmax(logits))
        return cls(top=not (is_values or is_labels), signs=signs, values=is_values, order=False, names=names)

    def __str__(self) -> str:
        readings = {
            "the same class": self.top,
            "the same sign" if self.order else "the same set of labels": self.signs,
            f"a value within {_SAME_VALUE} standard deviations": self.values,
            f"the same rank in each {LIST_LENGTH} rows (but for ties within {_TIED:.0%} of their range)": self.order,
        }
        return " and ".join(reading for reading, is_read in readings.items() if is_read)

    def conviction(self, logits: Tensor) -> Tensor:
        """A sum whose gradient shows what the model's own answers rest on. Unlike a loss's, it never vanishes."""
        logits = logits.float()
        if self.signs or not self.top:
            return (logits * torch.randn_like(logits).sign()).sum()
        best, place = logits.max(-1, keepdim=True)
        return (best[:, 0] - logits.scatter(-1, place, -torch.inf).logsumexp(-1)).sum()

    def compare(self, full: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """For each row: whether the answer is the same, and how much of its probability or value moves, from 0 to 1."""
        same, moved = [other.isfinite().all(-1)], []
        if self.top:
            same.append(full.argmax(-1) == other.argmax(-1))
            moved.append((full.softmax(-1) - other.softmax(-1)).abs().sum(-1) / 2)
        if self.signs:
            same.append(((full > 0) == (other > 0)).all(-1))
            moved.append((full.sigmoid() - other.sigmoid()).abs().amax(-1))
        if self.values:
            shift = ((full - other).abs() / full.std(0, correction=0).clamp(min=1e-12)).amax(-1)
            same.append(shift <= _SAME_VALUE)
            moved.append((shift / 2).clamp(max=1))
        if self.order:
            same.append(torch.cat([*map(_keeps_rank, full.split(LIST_LENGTH), other.split(LIST_LENGTH))]))
        return torch.stack(same).all(0), torch.stack(moved).amax(0).nan_to_num(1.0)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the columns of `members`."""
        if self.order:
            return ("negative", "positive") if self.signs else ()
        return self.names * (self.top + self.signs)

    def members(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """(rows, classes), twice: whether each row is given each class, and with what probability."""
        logits = torch.cat([-logits, logits], dim=1) if self.order else logits
        given, probabilities = [logits[:, :0] > 0], [logits[:, :0]]
        if self.top:
            given.append(nn.functional.one_hot(logits.argmax(-1), logits.shape[1]).bool())
            probabilities.append(logits.softmax(-1))
        if self.signs:
            given.append(logits > 0)
            probabilities.append(logits.sigmoid())
        return torch.cat(given, dim=1), torch.cat(probabilities, dim=1)

    def score(self, logits: Tensor, labels: Tensor | None) -> tuple[str, float] | None:
        """The metric's name and value. None if the labels are not of the kind that the outputs predict."""
        if labels is None:
            return None
        if self.top and _is_classes(logits, labels):
            labels = labels.flatten()
            return "accuracy", float((logits.argmax(-1) == labels)[labels >= 0].double().mean())
        if self.top or labels.numel() != logits.numel():
            return None
        labels = labels.view_as(logits).double()
        if not self.values:
            return "accuracy", float(((logits > 0) == (labels > 0.5)).double().mean())
        is_in_their_units = not self.signs and (logits.mean() - labels.mean()).abs() <= 3 * labels.std()
        return ("RMSE", float((logits - labels).square().mean().sqrt())) if is_in_their_units else None


def _is_classes(logits: Tensor, labels: Tensor) -> bool:
    return labels.numel() == len(logits) and not labels.is_floating_point() and bool((labels >= 0).any())


def _problem_of(logits: Tensor, labels: Tensor | None) -> str | None:
    if labels is not None and logits.shape[1] > 1 and _is_classes(logits, labels):
        return "single_label_classification"
    if labels is None or labels.numel() != logits.numel():
        return None
    if ((labels < 0) | (labels > 1)).any():
        return "regression"
    is_distribution = logits.shape[1] > 1 and ((labels.view_as(logits).sum(1) - 1).abs() < 0.01).all()
    return "multi_label_classification" if ((labels == 0) | (labels == 1)).all() and not is_distribution else None


def _is_softmax(logits: Tensor) -> bool:
    """A softmax loss is blind to a row's mean logit, so that stays small and steady. A sigmoid loss moves it."""
    means = logits.mean(1)
    is_steady = logits.shape[1] * means.var(correction=0) < logits.var(0, correction=0).mean() / 2
    return bool(is_steady and means.mean().abs() < logits.std() / 2)


def _keeps_rank(full: Tensor, other: Tensor) -> Tensor:
    """For each row of a list of shape (rows, 1): whether it stays on the same side of every other."""
    gaps = full - full.T
    return ((gaps * (other - other.T) > 0) | (gaps.abs() <= _TIED * gaps.max())).all(1)
