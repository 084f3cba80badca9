"""The mean of a language model's adapter over its run, kept in place of its weights if held-out data prefer it.

It is stochastic weight averaging (Izmailov et al. 2018) under the user's own learning rate schedule.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor, nn

from .. import processes
from ..batches import unwrap, writes_text
from .base import Method
from .run import Run
from .trial import try_weights

FIRST_SHARE = 0.3  # of the run, which is left out of the mean
SNAPSHOTS = 60  # the fewest in a whole run that has as many steps
LEAST_EVIDENCE = 2.0  # standard errors of the fall in held-out loss
MIN_BATCHES = 6
MAX_BATCHES = 64
_BATCHES_FOR_A_JUDGING_BATCH = 20  # of training, so that judging adds about 5% to a short run
_COUNT = "average_count"


@dataclass(frozen=True)
class Average:
    """The number of steps in the mean, and the held-out loss without it and with it."""

    steps: int
    loss_before: float | None = None
    loss_after: float | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason is not None:
            return f"The adapter is not averaged: {self.reason}."
        return (
            f"The adapter is the mean of {self.steps} of its steps, which took the held-out loss "
            f"from {self.loss_before:.3f} to {self.loss_after:.3f}."
        )


class AveragedAdapter(Method):
    """The mean lies in fp32 on the CPU, so it takes none of a device's memory."""

    name = "average"

    def applies(self, run: Run) -> bool:
        is_wanted = self.options.average and run.is_pretrained and not run.ends_on_checkpoint
        can_judge = run.held_out is not None and not run.has_reference
        can_write = not (run.is_sharded or run.optimizer_swaps_weights)
        return is_wanted and can_judge and can_write and writes_text(unwrap(run.model))

    def begin(self, run: Run) -> None:
        self._run = run
        self._mean: dict[str, Tensor] = {}
        self._count = 0
        self._result: Average | None = None

    def step(self, step: int, loss: Tensor | None) -> None:
        total = self._run.total_steps
        if step <= FIRST_SHARE * total or step % max(1, total // SNAPSHOTS):
            return
        adapter = _adapter_of(self._run.model)
        if adapter.keys() != self._mean.keys():
            self._mean = {}
            self._count = 0
        self._count += 1
        for name, parameter in adapter.items():
            weights = parameter.detach().to("cpu", torch.float32, copy=True).contiguous()
            self._mean.setdefault(name, weights).lerp_(weights, 1 / self._count)

    def end(self, kept_step: int) -> None:
        adapter = _adapter_of(self._run.model)
        if self._count >= 2 and adapter and adapter.keys() == self._mean.keys():
            with self._run.held_out_pass():
                self._result = self._keep_if_better(adapter)
        self._mean = {}

    def state_dict(self) -> dict[str, Any]:
        return self._mean | {_COUNT: torch.tensor(self._count)} if self._mean else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """From a state that has no mean, a new one begins."""
        self._mean = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        self._count = int(self._mean.pop(_COUNT, 0))

    def result(self) -> Average | None:
        return self._result

    def _keep_if_better(self, adapter: Mapping[str, Tensor]) -> Average:
        run = self._run
        affordable = run.total_steps * run.batches_per_step // _BATCHES_FOR_A_JUDGING_BATCH
        wanted = min(max(affordable, 2 * MIN_BATCHES), MAX_BATCHES)
        batches = list(itertools.islice(run.held_out_batches(), wanted))
        del batches[min(processes.gathered(len(batches))) :]
        if len(batches) < MIN_BATCHES:
            return Average(self._count, reason=f"judging its mean takes {MIN_BATCHES} held-out batches")
        before, after, is_kept = try_weights(
            adapter, self._mean, lambda: processes.averaged(list(map(run.loss, batches))), _is_clearly_lower
        )
        reason = None if is_kept else "its mean over the run is not clearly better"
        return Average(self._count, fmean(before), fmean(after), reason)


def _adapter_of(model: nn.Module) -> dict[str, Tensor]:
    """The trainable weights, if they are those of an adapter that can be averaged."""
    model = unwrap(model)
    configs = getattr(model, "peft_config", None)
    if not configs or any(config.peft_type == "ADALORA" for config in configs.values()):  # a mean would undo its ranks
        return {}
    trained: dict[str, Tensor] = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    return trained if all(type(tensor) is nn.Parameter for tensor in trained.values()) else {}


def _is_clearly_lower(before: list[float], after: list[float]) -> bool:
    gains = [old - new for old, new in zip(before, after, strict=True)]
    return all(map(math.isfinite, gains)) and fmean(gains) > LEAST_EVIDENCE * stdev(gains) / math.sqrt(len(gains))
