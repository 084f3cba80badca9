"""Trying settings on some rows, against the pass that reads all their tokens."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import processes
from .answers import CLASSES, Answers
from .plan import Setting
from .skipper import Skipper

MOST_CHANGE = 0.035  # by `Answers.change`. Up to it, the models that were measured lost under a point of accuracy.
MOST_LOST = 0.005  # of accuracy
TOO_MANY_CHANGES = "even a little skipping would change too many of its answers"
_SHARE_STEP = 0.1

Reader = Callable[[Any], tuple[Tensor, Any]]  # from a batch to its logits and labels


@dataclass(frozen=True)
class Outcome:
    """What a setting did on the rows of a trial.

    Attributes:
        skipped: The share of the blocks' work.
        agreement: The share of the rows whose answer stayed.
        change: The mean of `Answers.change`, plus its standard error.
        score: None without labels.
    """

    setting: Setting
    skipped: float
    agreement: float
    change: float
    score: float | None


class Trial:
    """All processes' rows count, up to `most_rows`: a loader pads its last batches with repeats. Use it in eval mode.

    Attributes:
        lengths: Each row's number of tokens.
        full: The outcome of skipping nothing.
    """

    def __init__(
        self, model: nn.Module, skipper: Skipper, batches: Sequence[Any], read: Reader, most_rows: int | None = None
    ) -> None:
        self._skipper = skipper
        self._batches = batches
        self._read = read
        self._most_rows = most_rows
        with skipper.recording() as passes:
            self._logits, self._labels = self._outputs(Setting())
        lengths = _of_all_processes([blocks[0].lengths.cpu() for blocks in passes])
        self.lengths: list[int] = lengths[:most_rows].tolist()
        self.answers = Answers.of(model, self._logits.shape[-1])
        self.full = Outcome(Setting(), 0.0, 1.0, 0.0, self.answers.score(self._logits, self._labels))

    def outcome(self, setting: Setting) -> Outcome:
        logits, _ = self._outputs(setting)
        changes = self.answers.change(self._logits, logits)
        return Outcome(
            setting,
            skipped=self._skipper.networks.plan.skipped(setting, self.lengths),
            agreement=float(self.answers.agree(self._logits, logits).double().mean()),
            change=float(changes.mean() + changes.std(correction=0) / math.sqrt(len(changes))),
            score=self.answers.score(logits, self._labels),
        )

    def best_of(self, settings: Iterable[Setting]) -> Outcome:
        return min(map(self.outcome, settings), key=lambda outcome: outcome.change)

    def changes_little(self, outcome: Outcome) -> bool:
        return outcome.change <= MOST_CHANGE

    def loses_little(self, outcome: Outcome) -> bool:
        """For a model that was trained to skip, whose answers may differ without being worse."""
        if outcome.score is None or self.full.score is None or self.answers.kind != CLASSES:
            return self.changes_little(outcome)
        return self.changes_little(outcome) or self.full.score - outcome.score <= MOST_LOST

    def eased_until(self, is_safe: Callable[[Outcome], bool], outcome: Outcome) -> Outcome:
        """`outcome` if it is safe. Otherwise that of the first lower share that is, or of skipping nothing."""
        plan = self._skipper.networks.plan
        share = plan.share
        while not is_safe(outcome):
            share = round(share - _SHARE_STEP, 2)
            if share < _SHARE_STEP:
                return self.full
            outcome = self.outcome(plan.setting(share, self.lengths, outcome.setting.way))
        return outcome

    @torch.no_grad()
    def _outputs(self, setting: Setting) -> tuple[Tensor, Tensor | None]:
        with self._skipper.using(setting):
            pairs = [self._read(batch) for batch in self._batches]
        logits = _of_all_processes([logits.float().cpu() for logits, _ in pairs])[: self._most_rows]
        if not all(isinstance(labels, Tensor) for _, labels in pairs):
            return logits, None
        return logits, _of_all_processes([labels.cpu() for _, labels in pairs])[: self._most_rows]


def _of_all_processes(own: Sequence[Tensor]) -> Tensor:
    """Their batches as one, in the order in which a loader dealt them."""
    rounds = itertools.zip_longest(*processes.gathered(own))
    return torch.cat([batch for batches in rounds for batch in batches if batch is not None])
