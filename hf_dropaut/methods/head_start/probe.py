"""A linear classifier of fixed features, in closed form: discriminant analysis with a shrunken covariance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

SHRINKAGE = 0.9  # the share of the covariance that is replaced by a multiple of the identity (Friedman 1989)
FOLDS = 5
_SCALES = (0.0, *torch.logspace(-4, 2, 49).tolist())


@dataclass(frozen=True)
class Probe:
    """Class scores, `features @ weight.T + bias`, which leave out how common each class is."""

    weight: Tensor  # (classes, width)
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias


@dataclass(frozen=True)
class Merit:
    """What some class scores add to knowing how common each class is."""

    scale: float  # the factor at which they add most
    gain: float  # the fall of the mean log-loss at that factor, in nats
    error: float  # the gain's standard error


def fit_probe(features: Tensor, labels: Tensor, classes: int) -> Probe:
    """`features` is (rows, width). A class without rows scores 0 everywhere."""
    centre = features.mean(0)
    centred = features - centre
    counts = labels.bincount(minlength=classes)
    means = centred.new_zeros(classes, len(centre)).index_add_(0, labels, centred) / counts.clamp(min=1)[:, None]
    residuals = centred - means[labels]
    covariance = residuals.T @ residuals / len(labels)
    # Without a floor, classes whose rows are all alike would give a singular matrix.
    variance = covariance.diagonal().mean().maximum(1e-4 * centred.square().mean()).clamp(min=1e-20)
    covariance *= 1 - SHRINKAGE
    covariance.diagonal().add_(SHRINKAGE * variance)
    weight = torch.linalg.solve(covariance, means.T).T
    return Probe(weight, -(weight * (centre + means / 2)).sum(1))


def cross_validated_scores(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Each row's class scores, by a probe that has not seen it."""
    folds = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)) % FOLDS
    scores = features.new_empty(len(labels), classes)
    for fold in range(FOLDS):
        is_held = folds == fold
        scores[is_held] = fit_probe(features[~is_held], labels[~is_held], classes)(features[is_held])
    return scores


def log_prior(labels: Tensor, classes: int) -> Tensor:
    """The logarithm of each class's share, drawn towards equal shares as far as chance explains the differences.

    Training moves a bias very little, so the noise of a small sample would stay in it.
    """
    counts = labels.bincount(minlength=classes).float()
    even = counts.mean()
    chi_squared = float((counts - even).square().sum() / even)
    counts = 1 + counts.lerp(even, (classes - 1) / max(chi_squared, classes - 1))
    return (counts / counts.sum()).log()


def merit_of(scores: Tensor, labels: Tensor) -> Merit:
    prior = log_prior(labels, scores.shape[1])

    def losses(scale: float) -> Tensor:
        return cross_entropy(scale * scores + prior, labels, reduction="none")

    scale = min(_SCALES, key=lambda scale: float(losses(scale).mean()))
    gains = losses(0.0) - losses(scale)
    return Merit(scale, float(gains.mean()), float(gains.std()) / math.sqrt(len(gains)))
