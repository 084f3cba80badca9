"""Running a model on some rows at other keep rates, for the guard to judge."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from .. import processes
from ..batches import count_rows, split_labels
from ..progress import with_progress
from .answers import Answers
from .attach import using
from .config import KeepRates, SkipConfig
from .guard import Guard, Judgement
from .slots import Slots

MOST_SEARCHED_ROWS = 4096  # for those of rare classes
_WANTED_ROWS = (64, 512)  # for a class, and for all classes together
_SHARE_STEP = 0.1
_HEAT_ROWS = 16
_HEAT_MARGIN = 1.5

Reader = Callable[[Any], Tensor]  # from a batch to its logits


class Trial:
    """Use it in eval mode. Unless it `is_local`, all processes' rows count, up to `most_rows`: loaders add repeats."""

    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Any],
        read: Reader,
        most_rows: int | None = None,
        *,
        is_local: bool = False,
    ) -> None:
        self._gathered: Callable[[Any], list[Any]] = (lambda own: [own]) if is_local else processes.gathered
        self._model = model
        self._read = read
        self._most_rows = most_rows
        self._sampled = len(batches)
        self.batches = list(batches)  # this process's, with any that `add_rare_classes` has found
        passes: list[list[Slots]] = []
        full = self.joined(self._outputs(self.batches, KeepRates(), passes))
        lengths = self._of_all([blocks[0].lengths[:, 0].cpu() for blocks in passes] or [torch.zeros(0)])
        self.lengths: list[int] = lengths[: len(full)].tolist()  # each row's tokens, if the model has the loop
        own = [split_labels(batch)[1] for batch in batches]
        has_labels = all(self._gathered(all(isinstance(part, Tensor) for part in own)))
        labels = self.joined([part.cpu() for part in own]) if has_labels else None
        self.guard = Guard(Answers.of(model, full, labels), full, len(full), labels)

    def add_rare_classes(self, more: Iterable[Any], without: Sequence[Any] = ()) -> None:
        """Search `more` for new rows of the classes that the model has seldom predicted."""
        guard = self.guard
        counts = guard.class_counts
        wanted = min(_WANTED_ROWS[0], _WANTED_ROWS[1] // max(1, len(counts)))
        lacking = torch.where(counts < wanted // 2, wanted - counts, 0)
        if not lacking.any():
            return
        known = {key for batch in (*self.batches, *without) for key in _fingerprints(batch)}
        found = []
        for batch in with_progress(more, "Looking for rare classes", unit="batch"):
            is_new = torch.tensor([key not in known for key in _fingerprints(batch)])
            if not is_new.any():
                continue
            (logits,) = self._outputs([batch], KeepRates())
            members = guard.answers.members(logits)[0] & is_new[:, None]
            if (is_wanted := (members & (lacking > 0)).any(1)).any():
                self.batches.append(rows_of(batch, is_wanted))
                found.append(logits[is_wanted])
                lacking -= members[is_wanted].sum(0)
            if not (lacking > 0).any():
                break
        self.guard = replace(guard, full=torch.cat([guard.full, self._of_all([guard.full[:0], *found])]))

    def judge(self, rates: KeepRates) -> Judgement:
        if not rates.skips:
            return self.guard.judge(self.guard.full)
        return self.guard.judge(self.joined(self._outputs(self.batches, rates)))

    def safe_rates(
        self, config: SkipConfig, rates: KeepRates, is_safe: Callable[[Judgement], bool]
    ) -> tuple[KeepRates, Judgement]:
        """`rates` if they are safe. Otherwise those of the first lower share that is, or those that skip nothing.

        Where a class has too few rows to judge, the share is lowered once more.
        """
        share, margin = config.share, self.guard.is_thin
        while rates.skips:
            if is_safe(judgement := self.judge(rates)):
                if not margin:
                    return rates, judgement
                margin = False
            share = round(share - _SHARE_STEP, 2)
            rates = config.rates(share, self.lengths, rates.merge_method) if share >= _SHARE_STEP else KeepRates()
        return rates, self.judge(rates)

    def joined(self, outputs: Sequence[Tensor]) -> Tensor:
        """A tensor for each of `batches` as one, with those of the other processes."""
        sample = self._of_all(outputs[: self._sampled])[: self._most_rows]
        return torch.cat([sample, self._of_all([sample[:0], *outputs[self._sampled :]])])

    def _of_all(self, own: Sequence[Tensor]) -> Tensor:
        """The processes' batches as one, in the order in which a loader dealt them."""
        rounds = itertools.zip_longest(*self._gathered(own))
        return torch.cat([batch for batches in rounds for batch in batches if batch is not None])

    @torch.no_grad()
    def _outputs(
        self, batches: Sequence[Any], rates: KeepRates, trace: list[list[Slots]] | None = None
    ) -> list[Tensor]:
        stage = "Trying skipping" if rates.skips else "Reading all tokens"
        with using(self._model, rates, trace):
            return [self._read(batch).float().cpu() for batch in with_progress(batches, stage, unit="batch")]


def best_merge_method(
    model: nn.Module, batches: Sequence[Any], read: Reader, config: SkipConfig, rates: KeepRates
) -> KeepRates:
    """`rates` with the method that changes the answers least. One that is far behind after a few rows is let go."""
    rivals = [replace(rates, merge_method=method) for method in config.merge_methods]
    first = max(processes.gathered(-(-_HEAT_ROWS // max(1, count_rows(batches[0])))))
    heat = Trial(model, batches[:first], read)
    drifts = [heat.judge(rival).drift for rival in rivals]
    rivals = [rival for rival, drift in zip(rivals, drifts, strict=True) if not drift > _HEAT_MARGIN * min(drifts)]
    if len(rivals) == 1:
        return rivals[0]
    final = Trial(model, batches, read)
    return min(rivals, key=lambda rival: final.judge(rival).change)


def rows_of(batch: Any, is_wanted: Tensor) -> Any:
    return recursively_apply(partial(_rows_of, is_wanted), batch)


def _rows_of(is_wanted: Tensor, values: Tensor) -> Tensor:
    return values[is_wanted] if values.shape[:1] == is_wanted.shape else values


def _fingerprints(batch: Any) -> list[float]:
    """A number for each row's inputs, which padding with zeros does not change."""
    parts: list[Tensor] = []
    recursively_apply(parts.append, split_labels(batch)[0])
    flat = [part.reshape(len(part), -1).cpu().double() for part in parts if part.shape[:1] == (count_rows(batch),)]
    sums = [(part * torch.arange(2, part.shape[1] + 2).double().sqrt()).sum(1) for part in flat]
    return torch.stack(sums).sum(0).round(decimals=5).tolist()
