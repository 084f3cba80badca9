"""The guard: whether a faster pass keeps the answers of the pass on all tokens, in all rows and in each class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import first_few
from .answers import Answers

MOST_CHANGE = 0.035  # up to it, the models that were measured lost under a point of accuracy
MOST_CLASS_CHANGE = 0.08
MOST_LOST = 0.005  # of accuracy
LEAST_CLASS_ROWS = 20  # to judge a class on its own


@dataclass(frozen=True)
class Judgement:
    agreement: float  # the share of the rows whose answer stayed
    change: float  # the mean of the share of changed answers and the probability that moves, plus its standard error
    drift: float  # the mean change of a logit
    changes_little: bool  # whether `change` is within the limit, and each class keeps its rows too
    loses_little: bool  # whether it changes little, or else the labels show it to be no worse
    metric: str | None  # the name of `score`. Both are None without usable labels.
    score: float | None


@dataclass(frozen=True)
class Guard:
    """The first `rows` of `full` are a sample. Any others were picked for their rare class, and count only for that."""

    answers: Answers
    full: Tensor
    rows: int
    labels: Tensor | None = None

    @property
    def class_counts(self) -> Tensor:
        return self.answers.members(self.full)[0].sum(0)

    @property
    def unjudged(self) -> tuple[str, ...]:
        """The classes that the model predicts for too few of the rows."""
        pairs = list(zip(self.answers.classes, self.class_counts.tolist(), strict=True))
        judged = {name for name, count in pairs if count >= LEAST_CLASS_ROWS}
        return tuple(dict.fromkeys(name for name, _ in pairs if name not in judged))

    @property
    def is_thin(self) -> bool:
        """Whether some classes have too few rows to judge even together."""
        counts = self.class_counts
        return bool(0 < counts[counts < LEAST_CLASS_ROWS].sum() < LEAST_CLASS_ROWS < self.rows)

    def judge(self, logits: Tensor) -> Judgement:
        full, sample = self.full[: self.rows], logits[: self.rows]
        same, moved = self.answers.compare(full, sample)
        changes = (moved + ~same) / 2
        change = float(changes.mean() + changes.std(correction=0) / math.sqrt(len(changes)))
        changes_little = change <= MOST_CHANGE and self._keeps_each_class(logits)
        metric, score = self.answers.score(sample, self.labels) or (None, None)
        loses_little = changes_little or (score is not None and self._is_no_worse(logits, score))
        drift = float((full - sample).abs().mean())
        return Judgement(float(same.double().mean()), change, drift, changes_little, loses_little, metric, score)

    def _keeps_each_class(self, logits: Tensor) -> bool:
        """A class must neither lose its rows nor gain others'."""
        (was, before), (now, after) = self.answers.members(self.full), self.answers.members(logits)
        lost = (was & ~now).sum(0) + ((before - after) * was).sum(0)
        gained = (now & ~was).sum(0) + ((after - before) * (now & ~was)).sum(0)
        return _is_little(lost / 2, was.sum(0)) and _is_little((gained - lost.clamp(min=0)) / 2, was.sum(0))

    def _is_no_worse(self, logits: Tensor, score: float) -> bool:
        """For a model that was trained to skip, whose answers may differ without being worse."""
        assert self.labels is not None
        answers, full, sample, labels = self.answers, self.full[: self.rows], logits[: self.rows], self.labels
        metric, full_score = answers.score(full, labels) or ("", math.nan)
        if answers.order and _concordance(sample, labels) < _concordance(full, labels) - MOST_LOST:
            return False
        if metric == "RMSE":
            return score <= full_score * (1 + 4 * MOST_LOST)
        if answers.top:
            truth = labels.view(-1, 1) == torch.arange(full.shape[1])
        else:
            truth = answers.members(labels.view_as(full) - 0.5)[0]
        was, now = (answers.members(part)[0][:, : truth.shape[1]] for part in (self.full, logits))
        truth = torch.cat([truth, was[self.rows :]])  # rows that were picked for their class are taken to have it
        lost = (was & truth).sum(0) - (now & truth).sum(0)
        return full_score - score <= MOST_LOST and _is_little(lost.float(), truth.sum(0))


def unjudged_note(classes: Sequence[str]) -> str:
    return f"These classes had too few rows to judge on their own: {first_few(classes, 5)}." if classes else ""


def _is_little(lost: Tensor, counts: Tensor) -> bool:
    """Classes with few rows are judged together, and each on its own only if it loses many of them."""
    is_few = counts < LEAST_CLASS_ROWS
    limits = torch.where(is_few, (counts / 3).clamp(min=2), MOST_CLASS_CHANGE * counts)
    return bool((lost <= limits).all() and lost[is_few].sum() <= MOST_CLASS_CHANGE * counts[is_few].sum())


def _concordance(scores: Tensor, labels: Tensor) -> float:
    """The share of the pairs of rows with different labels that the scores put in the right order."""
    scores, labels = scores.flatten(), labels.flatten()
    return float((scores[:, None] > scores)[labels[:, None] > labels].double().mean())
